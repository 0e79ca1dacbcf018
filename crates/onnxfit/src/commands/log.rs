//! Showing the library's notes and warnings.

use std::io::{self, Write};

use onnxfit::runner::Workers;
use onnxfit_data::redact;
use tracing::{Level, Metadata};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::SubscriberExt;

/// Gives `show` each note and warning of onnxfit as one line, after whether it is a warning.
pub fn log_to(show: fn(bool, &str)) {
    let message = debug_fn(|line, _, value| write!(line, "{value:?}"));
    let lines =
        tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false).fmt_fields(message);
    let lines =
        lines.with_writer(Line { show, is_warning: false }).with_filter(dynamic_filter_fn(|event, _| is_shown(event)));
    // This fails only if there is a subscriber already, and that one may as well have the lines.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines));
}

fn is_shown(event: &Metadata<'_>) -> bool {
    // The main worker has all the same things to say, but for the bad samples in another's share.
    let source = if Workers::is_other_worker() { "onnxfit_data::loader" } else { "onnxfit" };
    event.is_event() && *event.level() <= Level::INFO && event.target().starts_with(source)
}

/// Takes one event, which the formatter writes in one piece.
#[derive(Clone, Copy)]
struct Line {
    show: fn(bool, &str),
    is_warning: bool,
}

impl MakeWriter<'_> for Line {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self { is_warning: *event.level() != Level::INFO, ..*self }
    }
}

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.show)(self.is_warning, &redact(String::from_utf8_lossy(line).trim_end_matches('\n')));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
