//! Cells that list words or tags.

use super::{NAME_SEPARATOR, Value, parse_number};

/// The items of a list that Python, NumPy or JSON wrote into a cell.
fn written_list(text: &str) -> Option<Vec<String>> {
    if let Ok(items) = serde_json::from_str::<Vec<String>>(text) {
        return Some(items);
    }
    let (mut rest, mut items) = (text.trim().strip_prefix('[')?.strip_suffix(']')?, Vec::new());
    let is_gap = |c: char| c == ',' || c.is_whitespace();
    while let Some(first) = rest.trim_start_matches(is_gap).chars().next() {
        rest = rest.trim_start_matches(is_gap);
        let (item, len) = if matches!(first, '\'' | '"') {
            quoted(&rest[1..], first).map(|(item, len)| (item, len + 1))?
        } else {
            let number = rest.split(is_gap).next().filter(|word| parse_number(word).is_some())?;
            (number.to_owned(), number.len())
        };
        items.push(item);
        rest = &rest[len..];
    }
    Some(items)
}

/// A list of dicts or tuples that Python or NumPy printed, as JSON.
pub fn printed_as_json(text: &str) -> Option<String> {
    let (mut rest, mut json) = (text, String::new());
    loop {
        let (between, string) = rest.split_at(rest.find(['\'', '"']).unwrap_or(rest.len()));
        let words = [("}{", "},{"), ("None", "null"), ("True", "true"), ("False", "false"), ("(", "["), (")", "]")];
        json +=
            &words.iter().fold(String::from_iter(between.split_whitespace()), |own, (old, new)| own.replace(old, new));
        let Some(quote) = string.chars().next() else { return Some(json) };
        let (item, len) = quoted(&string[1..], quote)?;
        json += &serde_json::Value::from(item).to_string();
        rest = &string[len + 1..];
    }
}

/// The list `text` of a dict that JSON, Python or NumPy wrote into a cell. Of the last two, only its first item.
pub(crate) fn texts_of_record(text: &str) -> Option<Vec<String>> {
    if let Ok(record) = serde_json::from_str::<serde_json::Value>(text) {
        return serde_json::from_value(record["text"].clone()).ok();
    }
    let items = text.split_once("'text':")?.1.split_once('[')?.1;
    match items.chars().next()? {
        quote @ ('\'' | '"') => Some(vec![quoted(&items[1..], quote)?.0]),
        other => (other == ']').then(Vec::new),
    }
}

/// A Python string's contents, and its bytes up to the end of its closing quote.
fn quoted(text: &str, quote: char) -> Option<(String, usize)> {
    let (mut item, mut characters) = (String::new(), text.chars());
    loop {
        item.push(match characters.next()? {
            own if own == quote => return Some((item, text.len() - characters.as_str().len())),
            '\\' => match characters.next()? {
                'n' => '\n',
                't' => '\t',
                'r' => '\r',
                kind @ ('x' | 'u' | 'U') => {
                    let digits = characters.by_ref().take([2, 4, 8]["xuU".find(kind)?]);
                    char::from_u32(u32::from_str_radix(&String::from_iter(digits), 16).ok()?)?
                }
                other => other,
            },
            other => other,
        });
    }
}

impl Value<'_> {
    /// The items, if the cell is a list.
    pub fn list(&self) -> Option<Vec<String>> {
        match self {
            Self::Names(names) => Some(names.split_terminator(NAME_SEPARATOR).map(String::from).collect()),
            Self::Text(text) => written_list(text),
            Self::Array(ty, _) if ty.shape.len() == 1 => {
                let mut items = Vec::new();
                self.numbers(|number| items.push(number.to_string())).ok().map(|()| items)
            }
            _ => None,
        }
    }

    /// The items of a list, or else what spaces part.
    pub fn items(&self) -> Result<Vec<String>, String> {
        match (self.list(), self) {
            (Some(items), _) => Ok(items),
            (_, Self::Text(text)) => Ok(text.split_whitespace().map(String::from).collect()),
            (_, Self::Float(number)) => Ok(vec![number.to_string()]),
            (_, other) => Err(other.instead_of("a list")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_python_writes_them() {
        let list = |text| written_list(text).map(|items| items.join("|"));
        assert_eq!(list(r#"['It', "'s", 'a\\b', '\xa0', ',']"#).unwrap(), "It|'s|a\\b|\u{a0}|,");
        assert_eq!(list("['a' 'b'\n 'c']").unwrap(), "a|b|c");
        assert_eq!(list("[0 3, -100]").unwrap(), "0|3|-100");
        assert_eq!(list("[Update] it works [twice]"), None);
    }
}
