//! The parsers of the WAL stream, on valid messages and on mutated ones.

use bytes::{BufMut, Bytes, BytesMut};
use outbox_relay::core::event::{Columns, Event};
use outbox_relay::source::postgres::wal::connection::{ReplicationMessage, split_message};
use outbox_relay::source::postgres::wal::pgoutput::{Change, Decoder};
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

/// A leaf's description and one insert, with the columns in any order.
fn encode_messages(rng: &mut SmallRng, partition: i32, event: Columns<'_>) -> [Vec<u8>; 2] {
    let (position, created_at) = (event.position.to_be_bytes(), (event.created_at - 946_684_800_000_000).to_be_bytes());
    let headers = event.headers.map(|json| [&[1], json].concat());
    let (text, bytes) = if rng.random() { (event.payload, None) } else { (None, event.payload) };
    let (text_key, binary_key) = if rng.random() { (event.key, None) } else { (None, event.key) };
    let mut columns = [
        ("id", Some(&event.id.as_bytes()[..])),
        ("topic", Some(event.topic.as_bytes())),
        ("key", text_key),
        ("key_bytes", binary_key),
        ("payload", text),
        ("payload_bytes", bytes),
        ("headers", headers.as_deref()),
        ("created_at", Some(&created_at)),
        ("position", Some(&position)),
        ("added_by_a_user", Some(b"x")),
    ];
    columns.shuffle(rng);
    let mut relation = [b"R\0\0\0\x07outbox\0", format!("log_2_{partition}\0d\0\x0a").as_bytes()].concat();
    let mut insert = b"I\0\0\0\x07N\0\x0a".to_vec();
    for (name, value) in columns {
        relation.put_slice(format!("\0{name}\0\0\0\0\0\0\0\0\0").as_bytes());
        insert.put_u8(if value.is_some() { b'b' } else { b'n' });
        if let Some(value) = value {
            insert.put_u32(value.len() as u32);
            insert.put_slice(value);
        }
    }
    [relation, insert]
}

fn generate_event(rng: &mut SmallRng) -> Event {
    let [key, payload, headers] = [(); 3].map(|()| {
        let bytes: Vec<u8> = (0..rng.random_range(0..20)).map(|_| rng.random()).collect();
        rng.random_bool(0.7).then_some(bytes)
    });
    let columns = Columns {
        position: rng.random_range(1..i64::MAX),
        id: uuid::Uuid::from_u128(rng.random()),
        created_at: rng.random_range(0..1 << 60),
        topic: "zażółć",
        key: key.as_deref(),
        payload: payload.as_deref(),
        headers: headers.as_deref(),
    };
    Event::from_columns(columns, Bytes::from)
}

#[test]
fn an_insert_round_trips_and_no_prefix_of_it_is_accepted() {
    crate::run_seeds(500, |mut rng| {
        let (event, partition) = (generate_event(&mut rng), rng.random_range(0..5000));
        let [relation, insert] = encode_messages(&mut rng, partition, event.columns());
        let mut decoder = Decoder::default();
        assert!(decoder.decode_message(&insert).is_err(), "its table is not known yet");
        assert_eq!(decoder.decode_message(&relation), Ok(Change::Other));
        assert_eq!(decoder.decode_message(&insert), Ok(Change::Insert(partition, event.columns())));
        assert!((0..insert.len()).all(|length| decoder.decode_message(&insert[..length]).is_err()));
    });
}

fn mutate_bytes(rng: &mut SmallRng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.random_range(0..4) {
        let index = rng.random_range(0..bytes.len());
        match rng.random_range(0..4) {
            0 => drop(bytes.remove(index)),
            1 => bytes.insert(index, rng.random()),
            2 => bytes[index] = 0xff,
            _ => bytes[index] = rng.random(),
        }
    }
}

/// A `pgoutput` message in an XLogData message in a CopyData message.
fn frame_message(message: &[u8]) -> Vec<u8> {
    [&b"d"[..], &(29 + message.len() as u32).to_be_bytes(), b"w", &[0; 24], message].concat()
}

#[test]
fn framed_messages_round_trip_however_the_input_is_split() {
    crate::run_seeds(1000, |mut rng| {
        let event = generate_event(&mut rng);
        let expected = encode_messages(&mut rng, 3, event.columns());
        let (mut input, mut received) = (BytesMut::new(), Vec::new());
        for chunk in expected.each_ref().map(|message| frame_message(message)).concat().chunks(rng.random_range(1..200))
        {
            input.put_slice(chunk);
            while let Some((_, body)) = split_message(&mut input).unwrap() {
                let ReplicationMessage::Data { data, .. } = ReplicationMessage::parse(body).unwrap() else {
                    panic!("no data")
                };
                received.push(data);
            }
        }
        assert_eq!(received, expected);
    });
}

#[test]
fn mutated_messages_are_rejected_or_decoded_but_never_panic() {
    let (mut decoded_count, mut rejected_count) = (0, 0);
    crate::run_seeds(20_000, |mut rng| {
        let (event, mut decoder) = (generate_event(&mut rng), Decoder::default());
        for mut message in encode_messages(&mut rng, 3, event.columns()) {
            mutate_bytes(&mut rng, &mut message);
            let mut frame = frame_message(&message);
            if rng.random_bool(0.2) {
                mutate_bytes(&mut rng, &mut frame);
            }
            let Ok(Some((_, body))) = split_message(&mut frame[..].into()) else { continue };
            let Ok(ReplicationMessage::Data { data, .. }) = ReplicationMessage::parse(body) else { continue };
            match decoder.decode_message(&data) {
                Ok(Change::Insert(_, columns)) => {
                    assert_eq!(Event::from_shared_buffer(&data, columns).columns(), columns);
                    decoded_count += 1;
                }
                Ok(_) => {}
                Err(_) => rejected_count += 1,
            }
        }
    });
    assert!(std::env::var("SEED").is_ok() || decoded_count > 0 && rejected_count > 0);
}
