//! What operators see over HTTP: metrics, probes and the console. All of it is read-only.

mod console;
pub mod findings;
mod observer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use futures_util::future::join_all;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::runtime::Health;
use crate::source::postgres::Address;
use observer::{Observer, ShardView};

const LAG_BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 3600.0];

pub struct Server {
    listener: TcpListener,
    metrics: PrometheusHandle,
}

struct Context {
    health: Arc<Health>,
    metrics: PrometheusHandle,
    observers: Vec<Observer>,
}

impl Server {
    /// Also installs the metrics recorder, so it comes before anything that counts.
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        tracing::info!("the console is at http://{}/", listener.local_addr()?);
        Ok(Self { listener, metrics: PrometheusBuilder::new().set_buckets(&LAG_BUCKETS)?.install_recorder()? })
    }

    pub async fn serve(self, health: Arc<Health>, shards: Vec<Address>, retention: Duration) {
        let Self { listener, metrics } = self;
        let observers = shards.into_iter().map(|shard| Observer::start(shard, retention)).collect();
        let context = Arc::new(Context { health, metrics: metrics.clone(), observers });
        let router = Router::new()
            .route("/metrics", get(render_metrics))
            .route(
                "/healthz",
                get(async |State(context): State<Arc<Context>>| render_probe(&context.health.get_stalled_shards())),
            )
            .route("/readyz", get(async |State(context): State<Arc<Context>>| render_probe(&context.health.problems())))
            .route("/api/state", get(render_state))
            .with_state(context)
            .merge(console::build_routes());
        // Lag samples accumulate between scrapes unless they are folded into their buckets.
        let upkeep = async {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                metrics.run_upkeep();
            }
        };
        tokio::select! {
            Err(error) = axum::serve(listener, router).into_future() => tracing::error!(%error, "the HTTP server stopped"),
            () = upkeep => {}
        }
    }
}

impl Context {
    async fn get_views(&self) -> Vec<ShardView> {
        join_all(self.observers.iter().map(Observer::get_view)).await
    }
}

async fn render_metrics(State(context): State<Arc<Context>>) -> impl IntoResponse {
    context.get_views().await;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], context.metrics.render())
}

async fn render_state(State(context): State<Arc<Context>>) -> impl IntoResponse {
    let (shards, health) = (context.get_views().await, &context.health);
    Json(serde_json::json!({
        "relay": health.relay(),
        "version": env!("CARGO_PKG_VERSION"),
        "problems": health.problems(),
        "history": health.history(),
        "shards": shards,
    }))
}

fn render_probe(problems: &[String]) -> (StatusCode, String) {
    match problems {
        [] => (StatusCode::OK, "ok\n".into()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}
