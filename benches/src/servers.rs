//! The processes that a benchmark starts, all on loopback.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use redis::FromRedisValue;
use tempfile::TempDir;

/// Killed on drop.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

pub fn wait_for(what: &str, mut is_done: impl FnMut() -> bool) -> Result<()> {
    for _ in 0..1_000 {
        if is_done() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(20));
    }
    bail!("gave up waiting for {what}")
}

pub fn redis_program() -> PathBuf {
    std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()).into()
}

pub struct Redis {
    pub port: u16,
    process: Process,
    _folder: TempDir,
}

impl Redis {
    pub fn start(arguments: &[&str]) -> Result<Self> {
        Self::start_with(Command::new(redis_program()), arguments)
    }

    /// `server` is Redis itself, or a tool that runs it.
    pub fn start_with(mut server: Command, arguments: &[&str]) -> Result<Self> {
        let (port, folder) = (free_port()?, TempDir::new()?);
        let process = server
            .args(["--port", &port.to_string(), "--bind", "127.0.0.1", "--save", ""])
            .args(arguments)
            .current_dir(&folder)
            .stdout(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot start {}", server.get_program().display()))?;
        let redis = Self { port, process: Process(process), _folder: folder };
        wait_for("Redis", || redis.run::<()>(&["PING"]).is_ok())?;
        Ok(redis)
    }

    /// Three primaries. The bus port needs Redis 7.
    pub fn cluster() -> Result<Vec<Self>> {
        let mut nodes: Vec<Self> = Vec::new();
        for (first, last) in [("0", "5460"), ("5461", "10922"), ("10923", "16383")] {
            let bus = free_port()?.to_string();
            let node = Self::start(&["--cluster-enabled", "yes", "--cluster-port", &bus])?;
            node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last])?;
            for other in &nodes {
                other.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), &bus])?;
            }
            nodes.push(node);
        }
        let is_up = |node: &Self| {
            node.run(&["CLUSTER", "INFO"]).is_ok_and(|info: String| info.contains("state:ok"))
        };
        wait_for("the Cluster", || nodes.iter().all(is_up))?;
        Ok(nodes)
    }

    /// Lets the process exit by itself, so that a tool around it can write its results.
    pub fn shut_down(mut self) -> Result<()> {
        // Redis closes the connection without a reply.
        let _ = self.run::<()>(&["SHUTDOWN", "NOSAVE"]);
        wait_for("Redis to exit", || matches!(self.process.0.try_wait(), Ok(Some(_))))
    }

    /// Stops the process with its sockets open, or lets it go on.
    pub fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let (signal, id) =
            (if is_frozen { "-STOP" } else { "-CONT" }, self.process.0.id().to_string());
        ensure!(Command::new("kill").args([signal, &id]).status()?.success());
        Ok(())
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        let mut connection = redis::Client::open(self.url())?.get_connection()?;
        Ok(redis::Cmd::new().arg(words).query(&mut connection)?)
    }

    pub fn clear(&self) -> Result<()> {
        self.run::<()>(&["FLUSHALL"])?;
        self.run(&["CONFIG", "RESETSTAT"])
    }

    /// The number after `label` in `INFO`, or 0.
    pub fn info(&self, label: &str) -> Result<f64> {
        let info: String = self.run(&["INFO", "ALL"])?;
        let value =
            info.lines().find_map(|line| line.strip_prefix(label)?.split(',').next()?.parse().ok());
        Ok(value.unwrap_or(0.0))
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        Ok(self.info("used_cpu_sys:")? + self.info("used_cpu_user:")?)
    }

    /// The sum of all keys but the one that `connect` probes with. They must be plain counters.
    pub fn total(&self) -> Result<u64> {
        let script = "local sum = 0
            for _, key in ipairs(redis.call('KEYS', '*')) do
                if not key:find(':~') then sum = sum + redis.call('GET', key) end
            end
            return sum";
        self.run(&["EVAL", script, "0"])
    }
}

/// The port of a proxy that adds `round_trip` on the way to `port`, with no limit on bandwidth.
pub fn delayed(port: u16, round_trip: Duration) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let own_port = listener.local_addr()?.port();
    thread::spawn(move || -> Result<()> {
        for client in listener.incoming() {
            let (client, server) = (client?, TcpStream::connect(("127.0.0.1", port))?);
            relay(client.try_clone()?, server.try_clone()?, round_trip / 2)?;
            relay(server, client, round_trip / 2)?;
        }
        Ok(())
    });
    Ok(own_port)
}

fn relay(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
    Ok(())
}
