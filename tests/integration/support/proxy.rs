use std::net::SocketAddr;

use futures_util::future::join_all;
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
    /// The connections that are open go silent for good, as behind a NAT gateway. New ones work.
    ForgetOpen,
}

/// Stands between a limiter and a server on loopback, and fails as it is told to.
pub(crate) struct Proxy {
    address: SocketAddr,
    mode: watch::Sender<Mode>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub(crate) async fn to(port: u16) -> Self {
        Self::serve(listen().await, port, Vec::new())
    }

    /// One for each node of a Cluster. Where a reply names a node, it names that node's proxy.
    pub(crate) async fn to_each(ports: &[u16]) -> Vec<Self> {
        let listeners = join_all(ports.iter().map(|_| listen())).await;
        let proxied = listeners.iter().map(|listener| listener.local_addr().unwrap().port());
        let renamed: Vec<(u16, u16)> = ports.iter().copied().zip(proxied).collect();
        let serve = |(listener, port): (_, &u16)| Self::serve(listener, *port, renamed.clone());
        listeners.into_iter().zip(ports).map(serve).collect()
    }

    fn serve(listener: TcpListener, port: u16, renamed: Vec<(u16, u16)>) -> Self {
        let (address, (mode, watching)) =
            (listener.local_addr().unwrap(), watch::channel(Mode::Pass));
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, port, renamed.clone(), watching.clone()));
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

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

/// Both `CLUSTER SLOTS` and `MOVED` write a port as `:<port>\r\n`. All ports here have five digits.
fn rename_ports(reply: &mut [u8], renamed: &[(u16, u16)]) {
    for (old, new) in renamed {
        let [old, new] = [old, new].map(|port| format!(":{port}\r\n").into_bytes());
        while let Some(at) = reply.windows(old.len()).position(|bytes| bytes == old) {
            reply[at..at + old.len()].copy_from_slice(&new);
        }
    }
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    renamed: Vec<(u16, u16)>,
    mut mode: watch::Receiver<Mode>,
) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let mut cutting = mode.clone();
    let mut forgetting = mode.clone();
    let is_new = *mode.borrow() == Mode::ForgetOpen;
    let forgotten = async { forgetting.wait_for(|mode| *mode == Mode::ForgetOpen).await.map(drop) };
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
            let now = *mode.wait_for(|mode| *mode != Mode::HoldReplies).await.ok()?;
            matches!(now, Mode::Pass | Mode::ForgetOpen).then_some(())?;
            rename_ports(&mut buffer[..length], &renamed);
            to_client.write_all(&buffer[..length]).await.ok()?;
        }
        Some(())
    };
    tokio::select! {
        biased;
        _ = async { cutting.wait_for(|mode| *mode == Mode::Cut).await.map(drop) } => None,
        _ = forgotten, if !is_new => std::future::pending().await,
        _ = tokio::io::copy(&mut from_client, &mut to_server) => None,
        ended = replies => ended,
    }
}
