//! The rows of a file that names the classes of masks, each with an index, a colour or both.

use crate::format::parse_number;
use crate::pixels::Code;

const NAME_TITLES: [&str; 8] = ["name", "names", "class", "classes", "classname", "label", "labels", "category"];
const INDEX_TITLES: [&str; 6] = ["pixelvalue", "value", "trainid", "id", "index", "classid"];
const COLOUR_TITLES: [[&str; 2]; 3] = [["r", "red"], ["g", "green"], ["b", "blue"]];

pub(super) struct Row {
    pub name: String,
    pub index: Option<Code>,
    pub colour: Option<Code>,
}

fn plain(title: &str) -> String {
    title.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

pub(super) fn is_title_of_names(line: &str) -> bool {
    NAME_TITLES.contains(&&*plain(line))
}

/// Spreadsheets may write 3 as `3.0`.
fn whole(cell: &str) -> Option<u16> {
    let cell = cell.trim_matches(['(', ')', '[', ']', ' ']);
    let number = parse_number(cell).filter(|_| cell.starts_with(|c: char| c.is_ascii_digit()))?;
    (f64::from(number as u16) == number).then_some(number as u16)
}

fn hex_colour(cell: &str) -> Option<Code> {
    let digits = cell.strip_prefix('#').filter(|digits| digits.len() == 6)?;
    let [_, colour @ ..] = u32::from_str_radix(digits, 16).ok()?.to_be_bytes();
    Some(Code::of(colour))
}

/// What lies between the delimiters outside quotes.
fn delimited(line: &str) -> Vec<&str> {
    let mut is_quoted = false;
    let ends_cell = |c: char| {
        is_quoted ^= c == '"';
        !is_quoted && [',', ';', ':', '\t'].contains(&c)
    };
    line.split(ends_cell).map(|cell| cell.trim_matches([' ', '"'])).collect()
}

/// Whether delimiters set a number apart, so that the line is no bare name.
pub(super) fn is_tabular(line: &str) -> bool {
    matches!(&delimited(line)[..], cells @ [_, _, ..] if cells.iter().any(|cell| whole(cell).is_some()))
}

/// Its cells, with a colour's three numbers as three. Without delimiters, numbers come before the name or else after it.
fn cells(line: &str) -> Vec<String> {
    fn numbers_in(cell: &str) -> Option<Vec<&str>> {
        let words = Vec::from_iter(cell.split([' ', ',']).filter(|word| !word.is_empty()));
        (!words.is_empty() && words.iter().all(|word| whole(word).is_some())).then_some(words)
    }
    let cells = Vec::from_iter(delimited(line).into_iter().flat_map(|cell| numbers_in(cell).unwrap_or(vec![cell])));
    let is_value = |word: &&&str| whole(word).is_some() || hex_colour(word).is_some();
    let [only] = cells[..] else { return cells.into_iter().map(String::from).collect() };
    let words = Vec::from_iter(only.split_whitespace());
    let (values, name) = match words.iter().take_while(is_value).count() {
        0 => {
            let (name, values) = words.split_at(words.len() - words.iter().rev().take_while(is_value).count());
            (values, name)
        }
        count => words.split_at(count),
    };
    values.iter().map(|word| word.to_string()).chain([name.join(" ")]).collect()
}

/// The lines that have a value. Titles have none, and a header says which column holds what.
pub(super) fn rows(lines: &[&str]) -> Vec<Row> {
    let has_value = |cells: &Vec<String>| cells.iter().any(|cell| whole(cell).is_some() || hex_colour(cell).is_some());
    let all = Vec::from_iter(lines.iter().map(|line| cells(line)));
    let header = all.iter().take_while(|cells| !has_value(cells)).find(|cells| cells.len() > 1);
    let header = header.map(|titles| Vec::from_iter(titles.iter().map(|title| plain(title))));
    let row = |cells: &Vec<String>| {
        let titled = |titles: &[&str]| {
            let header = header.as_ref().filter(|header| header.len() == cells.len())?;
            titles.iter().find_map(|title| header.iter().position(|own| own == title)).map(|at| &*cells[at])
        };
        let is_name = |cell: &&str| !cell.is_empty() && whole(cell).is_none() && hex_colour(cell).is_none();
        let name = titled(&NAME_TITLES).filter(is_name).or(cells.iter().map(String::as_str).find(is_name));
        let numbers = Vec::from_iter(cells.iter().filter_map(|cell| whole(cell)));
        let levels = match COLOUR_TITLES.map(|titles| titled(&titles).and_then(whole)) {
            [Some(red), Some(green), Some(blue)] => Some([red, green, blue]),
            _ => numbers.last_chunk().copied(),
        };
        let colour = levels.map(|levels| Code::of(levels.map(|level| level.min(255) as u8)));
        let index = titled(&INDEX_TITLES).and_then(whole).or(numbers.first().copied().filter(|_| numbers.len() != 3));
        Row {
            name: name.unwrap_or_default().into(),
            index: index.map(Code::gray),
            colour: cells.iter().find_map(|cell| hex_colour(cell)).or(colour),
        }
    };
    all.iter().filter(|cells| has_value(cells)).map(row).collect()
}
