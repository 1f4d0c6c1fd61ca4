//! A TCP proxy between two loopback ports that breaks connections on demand.

use anyhow::{Result, anyhow};
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone, Copy, PartialEq)]
enum ConnectionState {
    Open,
    BlackHoled,
    Closed,
}

struct State {
    target_port: u16,
    initial_state: ConnectionState,
    connections: Vec<watch::Sender<ConnectionState>>,
}

/// Runs on a thread of its own until dropped, so callers are free to block.
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
    _stop: DropGuard,
}

/// `url` with its port replaced.
pub fn replace_port(url: &str, port: u16) -> Result<String> {
    let mut url = url::Url::parse(url)?;
    url.set_port(Some(port)).map_err(|()| anyhow!("the URL has no host"))?;
    Ok(url.into())
}

impl Proxy {
    /// Listens on a free port and forwards to the loopback port `target_port`.
    pub fn start(target_port: u16) -> Result<Self> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let state =
            Arc::new(Mutex::new(State { target_port, initial_state: ConnectionState::Open, connections: Vec::new() }));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let stop = CancellationToken::new();
        let task = stop.clone().run_until_cancelled_owned(accept_connections(listener, state.clone()));
        std::thread::spawn(move || runtime.block_on(task));
        Ok(Self { port, state, _stop: stop.drop_guard() })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The URL that reaches the server of `direct_url` through this proxy.
    pub fn url(&self, direct_url: &str) -> Result<String> {
        replace_port(direct_url, self.port)
    }

    /// Closes every connection.
    pub fn close_connections(&self) {
        self.set_connection_states(ConnectionState::Closed);
    }

    /// Existing connections forward nothing any more, not even a FIN. New ones work.
    pub fn black_hole_existing(&self) {
        self.set_connection_states(ConnectionState::BlackHoled);
    }

    /// Likewise, but only the oldest connection that still works.
    pub fn black_hole_oldest(&self) {
        let state = self.lock_state();
        let oldest = state
            .connections
            .iter()
            .find(|connection| !connection.is_closed() && *connection.borrow() == ConnectionState::Open);
        if let Some(connection) = oldest {
            connection.send_replace(ConnectionState::BlackHoled);
        }
    }

    /// As [`black_hole_existing`](Self::black_hole_existing), and new connections too until [`restore_forwarding`](Self::restore_forwarding).
    pub fn black_hole(&self) {
        self.lock_state().initial_state = ConnectionState::BlackHoled;
        self.black_hole_existing();
    }

    /// New connections work again. Black-holed ones remain until [`close_connections`](Self::close_connections).
    pub fn restore_forwarding(&self) {
        self.lock_state().initial_state = ConnectionState::Open;
    }

    /// Sends new connections to `target_port`. Existing ones are unaffected.
    pub fn set_target_port(&self, target_port: u16) {
        self.lock_state().target_port = target_port;
    }

    fn set_connection_states(&self, connection: ConnectionState) {
        for sender in &self.lock_state().connections {
            sender.send_if_modified(|state| {
                *state != ConnectionState::Closed && std::mem::replace(state, connection) != connection
            });
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("mutex is not poisoned")
    }
}

async fn accept_connections(listener: std::net::TcpListener, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (client, _) = listener.accept().await?;
        let mut state = state.lock().expect("mutex is not poisoned");
        let (sender, connection) = watch::channel(state.initial_state);
        state.connections.retain(|sender| !sender.is_closed());
        state.connections.push(sender);
        tokio::spawn(forward_connection(client, state.target_port, connection));
    }
}

async fn forward_connection(
    mut client: TcpStream,
    target_port: u16,
    mut connection: watch::Receiver<ConnectionState>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        biased;
        _ = connection.wait_for(|connection| *connection != ConnectionState::Open) => {}
        _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 1 << 16, 1 << 16) => return Ok(()),
    }
    let _ = connection.wait_for(|connection| *connection == ConnectionState::Closed).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    /// The number of bytes echoed, or `None` if the connection hangs.
    async fn send_and_receive(stream: &mut TcpStream) -> Option<usize> {
        let _ = stream.write_all(b"x").await;
        let read = tokio::time::timeout(Duration::from_millis(500), stream.read(&mut [0])).await;
        read.ok().map(|count| count.unwrap_or(0))
    }

    #[tokio::test]
    async fn black_holed_connections_hang_until_closed_while_new_ones_work() -> Result<()> {
        let server = TcpListener::bind("127.0.0.1:0").await?;
        let proxy = Proxy::start(server.local_addr()?.port())?;
        tokio::spawn(async move {
            while let Ok((stream, _)) = server.accept().await {
                let (mut input, mut output) = stream.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut input, &mut output).await });
            }
        });
        let connect = || TcpStream::connect(("127.0.0.1", proxy.port()));
        let mut old = connect().await?;
        assert_eq!(send_and_receive(&mut old).await, Some(1));
        proxy.black_hole();
        assert_eq!(send_and_receive(&mut connect().await?).await, None);
        proxy.restore_forwarding();
        assert_eq!(send_and_receive(&mut connect().await?).await, Some(1));
        assert_eq!(send_and_receive(&mut old).await, None);
        proxy.close_connections();
        assert_eq!(send_and_receive(&mut old).await, Some(0));
        Ok(())
    }
}
