//! Stopping a run from outside.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result};

/// Tells a run to finish its step, save and return. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Interrupt {
    signal: Arc<AtomicUsize>,
}

impl Interrupt {
    /// One that SIGINT, SIGTERM and SIGHUP raise. A second of the first two ends the process at once, with 128 plus its
    /// number. SIGHUP never does, since a closing terminal sends several, and under `nohup` it stays ignored. On
    /// Windows, they are Ctrl-C, Ctrl-Break and a closed window.
    ///
    /// The handlers stay for the life of the process, so call this once, and only from a program that owns it.
    pub fn on_signals() -> Result<Self> {
        let interrupt = Self::default();
        interrupt.listen().map_err(Error::other)?;
        Ok(interrupt)
    }

    #[cfg(unix)]
    fn listen(&self) -> io::Result<()> {
        use std::sync::atomic::AtomicBool;
        use std::thread;
        use std::time::Duration;

        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
        use signal_hook::flag;

        /// A repeat this soon is the same signal: GNU `timeout` sends it to the process and then to its group.
        const ECHO: Duration = Duration::from_millis(20);

        let armed: [Arc<AtomicBool>; 2] = Default::default();
        let has_come = Arc::<AtomicBool>::default();
        for (signal, own, other) in [(SIGINT, &armed[0], &armed[1]), (SIGTERM, &armed[1], &armed[0])] {
            flag::register_conditional_shutdown(signal, 128 + signal, own.clone())?;
            flag::register(signal, other.clone())?;
            flag::register(signal, has_come.clone())?;
            flag::register_usize(signal, self.signal.clone(), signal as usize)?;
        }
        if !onnxfit_workers::signals::is_ignored(SIGHUP) {
            flag::register_usize(SIGHUP, self.signal.clone(), SIGHUP as usize)?;
        }
        let arm = move || {
            while !has_come.load(Ordering::SeqCst) {
                thread::sleep(ECHO);
            }
            thread::sleep(ECHO);
            armed.iter().for_each(|flag| flag.store(true, Ordering::SeqCst));
        };
        thread::Builder::new().spawn(arm)?;
        // With a handler, a write past the file size limit is an error to report, rather than the end of the process.
        flag::register(SIGXFSZ, Arc::default())?;
        Ok(())
    }

    #[cfg(windows)]
    fn listen(&self) -> io::Result<()> {
        let interrupt = self.clone();
        onnxfit_workers::signals::on_console_events(move |signal| interrupt.raise(signal))
    }

    /// Acts as if the signal with this number had come.
    pub fn raise(&self, signal: i32) {
        self.signal.store(signal as usize, Ordering::Relaxed);
    }

    /// The signal that has come, if any.
    pub fn signal(&self) -> Option<i32> {
        Some(self.signal.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }
}
