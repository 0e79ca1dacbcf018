//! Showing the library's notes and warnings.

use std::fmt::{self, Write as _};

use onnxfit::runner::Workers;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Gives `show` each note and warning of onnxfit as one line, after whether it is a warning.
pub fn log_to(show: fn(bool, &str)) {
    // This fails only if there is a subscriber already, and that one may as well have the lines.
    let _ = tracing::subscriber::set_global_default(Lines(show));
}

struct Lines(fn(bool, &str));

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO && metadata.target().starts_with("onnxfit")
    }

    fn event(&self, event: &Event<'_>) {
        // The main worker has all the same things to say, but for the bad samples in another's share.
        if Workers::is_other_worker() && !event.metadata().target().starts_with("onnxfit_data::loader") {
            return;
        }
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let _ = write!(line, "{value:?}");
        });
        self.0(*event.metadata().level() != Level::INFO, &onnxfit::data::redact(&line));
    }

    // No span is enabled, so these have nothing to keep.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
