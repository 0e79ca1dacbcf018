//! The top level of a YAML file, as text, by the rules of libyaml and PyYAML.

use std::collections::HashMap;
use std::rc::Rc;

use libyaml_safer::{EventData, Parser};

use crate::error::guarded;
use crate::limits::MAX_DEPTH;
use crate::{Origin, Result};

/// The value of one key: a scalar, a list of scalars, or the keys and values of a map by turns.
#[derive(Default)]
pub(super) struct Setting {
    pub items: Vec<String>,
    /// The scalars of each list or map within it.
    pub inner: Vec<Vec<String>>,
    pub is_map: bool,
    /// Whether it also holds aliases or nested values, which `items` leaves out.
    pub is_partial: bool,
}

/// By key, in lower case. An alias of a whole value shares it, so a file cannot blow up in memory.
pub(super) type Settings = HashMap<String, Rc<Setting>>;

pub(super) fn settings(text: &str, file: &str) -> Result<Settings> {
    // The library expects the last line to end.
    let text = format!("{text}\n");
    guarded(|| Ok(parse(&text, file))).map_err(|_| Origin::file(file).error("it cannot be read as YAML"))?
}

fn parse(text: &str, file: &str) -> Result<Settings> {
    let at_line = |line: u64| Origin::file(file).at(format_args!("line {}", line + 1));
    let (mut bytes, mut parser) = (text.as_bytes(), Parser::new());
    parser.set_input_string(&mut bytes);
    let (mut settings, mut anchors) = (Settings::new(), Settings::new());
    let (mut key, mut value, mut own_anchor, mut depth) = (None, Setting::default(), None, 0);
    loop {
        let event = parser.parse().map_err(|error| {
            error.problem_mark().map_or(Origin::file(file), |mark| at_line(mark.line)).error(error.problem())
        })?;
        let (line, is_map) = (event.start_mark.line, matches!(event.data, EventData::MappingStart { .. }));
        let (fail, mut shared) = (|cause: &str| Err(at_line(line).error(cause)), None);
        match event.data {
            EventData::StreamEnd | EventData::DocumentEnd { .. } => return Ok(settings),
            EventData::Scalar { .. } | EventData::SequenceStart { .. } if depth == 0 => {
                return fail("expected settings such as `train:` and `names:`");
            }
            EventData::MappingStart { .. } | EventData::SequenceStart { .. } if depth == MAX_DEPTH => {
                return fail(&format!("it is nested more than {MAX_DEPTH} deep"));
            }
            EventData::MappingStart { anchor, .. } | EventData::SequenceStart { anchor, .. } => {
                if depth == 1 {
                    (value.is_map, own_anchor) = (is_map, anchor);
                }
                value.is_partial |= depth > 1;
                value.inner.extend((depth == 2).then(Vec::new));
                depth += 1;
                continue;
            }
            EventData::MappingEnd | EventData::SequenceEnd => depth -= 1,
            EventData::Scalar { value: text, anchor, .. } => {
                own_anchor = if depth == 1 { anchor } else { own_anchor };
                match (depth, value.inner.last_mut()) {
                    (..=2, _) => value.items.push(text),
                    (3, Some(inner)) => inner.push(text),
                    _ => {}
                }
            }
            EventData::Alias { anchor } => {
                shared = anchors.get(&anchor).filter(|_| key.is_some()).cloned();
                value.is_partial = true;
            }
            _ => continue,
        }
        if depth == 1 {
            let done = Rc::new(std::mem::take(&mut value));
            let done = shared.unwrap_or(done);
            anchors.extend(own_anchor.take().map(|anchor| (anchor, done.clone())));
            match key.take() {
                Some(key) => drop(settings.insert(key, done)),
                None => key = Some(done.items.concat().to_lowercase()),
            }
        }
    }
}
