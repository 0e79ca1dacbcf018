//! Cuts a raw text into words.

use std::ops::Range;

const CLITICS: [&str; 2] = ["'s", "’s"];

/// Scripts that set no spaces between words, from the CJK radicals to the last ideographs but for Hangul.
fn stands_alone(character: char) -> bool {
    matches!(character, '\u{2e80}'..'\u{ac00}' | '\u{f900}'..'\u{fb00}' | '\u{ff00}'..'\u{ff66}' | '\u{20000}'..)
}

/// The bytes of each word of a text, cut as tagged corpora are: punctuation at either end of a word is apart from it.
pub fn split_words(text: &str) -> Vec<Range<usize>> {
    let is_mark = |c: char| {
        (c.is_ascii_punctuation() && !"@#_".contains(c)) || "«»¡¿।،؟".contains(c) || matches!(c, '\u{2010}'..'\u{2060}')
    };
    let mut words = Vec::new();
    for piece in text.split_whitespace().flat_map(|piece| piece.split_inclusive(stands_alone)) {
        let run = piece.trim_end_matches(stands_alone);
        let (lead, rest) = run.split_at(run.len() - run.trim_start_matches(is_mark).len());
        let mut core = rest.trim_end_matches(is_mark);
        // An abbreviation such as `U.S.` keeps its last point.
        if core.contains('.')
            && core.split('.').all(|part| part.chars().count() == 1)
            && rest[core.len()..].starts_with('.')
        {
            core = &rest[..=core.len()];
        }
        let stem = CLITICS.iter().find_map(|clitic| core.strip_suffix(clitic)).unwrap_or(core);
        let parts = lead.matches(is_mark).chain([stem, &core[stem.len()..]]).chain(rest[core.len()..].matches(is_mark));
        for part in parts.chain([&piece[run.len()..]]).filter(|part| !part.is_empty()) {
            let start = part.as_ptr().addr() - text.as_ptr().addr();
            words.push(start..start + part.len());
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_is_apart_from_words() {
        let words = |text: &str| Vec::from_iter(split_words(text).into_iter().map(|word| &text[word])).join("|");
        assert_eq!(words("“Zoë's” in the U.S., @home (really)!"), "“|Zoë|'s|”|in|the|U.S.|,|@home|(|really|)|!");
        assert_eq!(words("在Oslo住 ..."), "在|Oslo|住|.|.|.");
    }
}
