use std::{cell::RefCell, io, sync::Once};

thread_local! {
    static LINES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct ThisThread;

impl io::Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LINES.with_borrow_mut(|lines| lines.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What this thread has logged since the last call. The first call starts the recording.
pub(crate) fn logs() -> String {
    static STARTED: Once = Once::new();
    STARTED
        .call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| ThisThread).init());
    String::from_utf8(LINES.take()).unwrap()
}
