use std::net::SocketAddr;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{JoinHandle, JoinSet},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Pass,
    /// Closes every connection, old and new.
    Cut,
    /// Lets commands through, and closes a connection in place of its next reply.
    LoseReplies,
    /// Lets commands through, and keeps their replies until the mode changes.
    HoldReplies,
}

/// Stands between a limiter and a server on loopback, and fails as it is told to.
pub(crate) struct Proxy {
    address: SocketAddr,
    mode: watch::Sender<Mode>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub(crate) async fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (mode, watching)) =
            (listener.local_addr().unwrap(), watch::channel(Mode::Pass));
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, port, watching.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, mode, task }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub(crate) fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(mut client: TcpStream, port: u16, mut mode: watch::Receiver<Mode>) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let mut cutting = mode.clone();
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
            let now = *mode.wait_for(|mode| *mode != Mode::HoldReplies).await.ok()?;
            (now == Mode::Pass).then_some(())?;
            to_client.write_all(&buffer[..length]).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        biased;
        _ = async { cutting.wait_for(|mode| *mode == Mode::Cut).await.map(drop) } => None,
        _ = tokio::io::copy(&mut from_client, &mut to_server) => None,
        ended = replies => ended,
    }
}
