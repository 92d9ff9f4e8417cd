use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep_until},
};

use super::Redis;

/// A real Redis behind a proxy that makes it as slow or as distant as a test says.
pub(crate) struct SlowRedis {
    pub(crate) redis: Redis,
    port: u16,
    pace: Arc<Mutex<Pace>>,
    task: JoinHandle<()>,
}

struct Pace {
    /// All connections wait in one queue, as they do for Redis's one thread.
    per_key: Duration,
    busy_until: Instant,
    reply_delay: Duration,
}

impl SlowRedis {
    pub(crate) async fn start() -> Self {
        let (redis, listener) = (Redis::start(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (port, zero) = (listener.local_addr().unwrap().port(), Duration::ZERO);
        let pace = Pace { per_key: zero, busy_until: Instant::now(), reply_delay: zero };
        let pace = Arc::new(Mutex::new(pace));
        let task = tokio::spawn(serve(listener, redis.port, pace.clone()));
        Self { redis, port, pace, task }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// A check has one Redis key for each rule, and an adjustment has two.
    pub(crate) fn limit_to(&self, keys_per_second: u32) {
        self.pace.lock().unwrap().per_key = Duration::from_secs(1) / keys_per_second;
    }

    pub(crate) fn delay_replies(&self, delay: Duration) {
        self.pace.lock().unwrap().reply_delay = delay;
    }
}

impl Drop for SlowRedis {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(listener: TcpListener, port: u16, pace: Arc<Mutex<Pace>>) {
    let mut relays = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let Ok(server) = TcpStream::connect(("127.0.0.1", port)).await else { continue };
        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
        let ((from_client, to_client), (from_server, to_server)) =
            (client.into_split(), server.into_split());
        let (work, distance) = (pace.clone(), pace.clone());
        relays.spawn(relay(from_client, to_server, move |commands| {
            let text = String::from_utf8_lossy(commands);
            let keys = text.matches("rl:v1:").count() - text.matches("rl:v1:~").count();
            let mut pace = work.lock().unwrap();
            pace.busy_until = pace.busy_until.max(Instant::now()) + pace.per_key * keys as u32;
            pace.busy_until
        }));
        relays.spawn(relay(from_server, to_client, move |_| {
            Instant::now() + distance.lock().unwrap().reply_delay
        }));
    }
}

/// Passes bytes on at the time that `due` gives for them.
async fn relay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, due: impl Fn(&[u8]) -> Instant) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let reading = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            drop(sender.send((due(&buffer[..length]), buffer[..length].to_vec())));
        }
    };
    let writing = async move {
        while let Some((due, bytes)) = receiver.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            drop(to.write_all(&bytes).await);
        }
    };
    tokio::join!(reading, writing);
}
