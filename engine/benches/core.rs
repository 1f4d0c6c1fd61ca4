//! What each event costs in the cursor, in the dispatcher and to build as a message.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use outbox_relay::core::cursor::{Cursor, END, Positions};
use outbox_relay::core::delivery::OrderedStreamId;
use outbox_relay::core::dispatcher::Dispatcher;
use outbox_relay::core::event::{Columns, Event};
use outbox_relay::core::snapshot::Snapshot;
use outbox_relay::sink::build_kafka_headers;

const EVENT_COUNT: i64 = 4096;

fn create_event(position: i64, key: i64, headers: Option<&[u8]>) -> Event {
    let (key, id) = (key.to_string(), uuid::Uuid::new_v4());
    let (key, payload) = (Some(key.as_bytes()), Some(&[b'x'; 256][..]));
    Event::from_columns(Columns { position, id, topic: "orders", key, payload, headers, created_at: 0 }, Bytes::from)
}

/// A cursor that has read every position but the multiples of `gap_interval`.
fn create_read_cursor(position_count: i64, gap_interval: i64) -> Cursor {
    let mut cursor = Cursor::new(Positions::from_iter(Some(1..END)));
    for position in (1..=position_count).filter(|position| position % gap_interval != 0) {
        cursor.mark_read(position..position + 1);
    }
    cursor
}

fn bench_cursor(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cursor");
    for gap_count in [100, 50_000] {
        let mut cursor = create_read_cursor(gap_count * 10 + 1, 10);
        cursor.set_gap_writers(cursor.last_allocated_position(), vec![1]);
        cursor.finish_read(cursor.last_allocated_position() + 1, &Snapshot::default());
        group.bench_function(format!("plan and checkpoint behind {gap_count} deferred gaps"), |bencher| {
            bencher.iter(|| (cursor.get_ranges_to_read(1024), cursor.get_checkpoint(Vec::new(), 64)));
        });
    }
    group.throughput(Throughput::Elements(EVENT_COUNT as u64));
    for (name, gap_interval) in [("mark_read, no gaps", END), ("mark_read, 10% gaps", 10)] {
        group.bench_function(name, |bencher| bencher.iter(|| create_read_cursor(EVENT_COUNT, black_box(gap_interval))));
    }
}

fn bench_dispatcher(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("dispatcher");
    group.throughput(Throughput::Elements(EVENT_COUNT as u64));
    for key_count in [1, EVENT_COUNT] {
        let events: Vec<_> =
            (0..EVENT_COUNT).map(|position| create_event(position, position % key_count, None)).collect();
        let deliver_events = |events: Vec<Event>| {
            let (mut dispatcher, mut ids) = (Dispatcher::default(), Vec::new());
            events.into_iter().for_each(|event| dispatcher.enqueue_event(event));
            dispatcher.dispatch_ready(|_, _, id| {
                ids.push(id);
                Some(OrderedStreamId(0))
            });
            ids.into_iter().for_each(|id| dispatcher.handle_result(id, Ok(()), |_| {}));
            assert_eq!(dispatcher.size_bytes(), 0);
        };
        group.bench_function(format!("{key_count} keys"), |bencher| {
            bencher.iter_batched(|| events.clone(), deliver_events, BatchSize::SmallInput)
        });
    }
}

fn bench_headers(criterion: &mut Criterion) {
    let headers = br#"{"type": "OrderPaid", "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"}"#;
    for (name, event) in [("only the id", create_event(1, 1, None)), ("two headers", create_event(1, 1, Some(headers)))]
    {
        criterion.bench_function(&format!("headers/{name}"), |bencher| {
            bencher.iter(|| build_kafka_headers(black_box(&event)))
        });
    }
}

criterion_group!(benches, bench_cursor, bench_dispatcher, bench_headers);
criterion_main!(benches);
