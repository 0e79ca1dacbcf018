//! A data set in any form. The input's first part holds options, and each other a file's name, a line break and its
//! contents. A name such as `a.zip/b.csv` or `a.xlsx/xl/workbook.xml` stands for a member of an archive.

#![no_main]

use std::collections::BTreeMap;

use onnxfit_data::dense::Pairing;
use onnxfit_data::{Consumer, HoldOut, OpenOptions, TextFormat, TextUse, is_image_name};
use onnxfit_fuzz::{
    accepted, all_parts, allow_caught_library_panics, folder, may_leave_the_folder, read, try_write,
    with_png_checksums, zipped,
};

/// Words, and pairs such as `target=y`.
struct Options<'a>(BTreeMap<&'a str, &'a str>);

impl Options<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).copied()
    }

    fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The first of the `choices` that is named, or else the first of all.
    fn choose<T: Copy>(&self, choices: &[(&str, T)]) -> T {
        choices.iter().find(|(name, _)| self.has(name)).unwrap_or(&choices[0]).1
    }

    fn for_opening(&self) -> Option<OpenOptions> {
        use {Consumer::*, Pairing::*, TextUse::*};
        let [encoding, delimiter, decimal] = ["encoding", "delimiter", "decimal"].map(|key| self.get(key));
        let list = |key| Vec::from_iter(self.get(key).into_iter().flat_map(|list| list.split(',')).map(String::from));
        let texts = [("tags", Tags), ("decoder", Decoder), ("generate", Generation), ("embed", Embeddings)];
        let mut options = OpenOptions::new()
            .format(accepted(TextFormat::new(encoding, delimiter, decimal, self.has("no-header")))?)
            .text_use(self.choose(&[&[("any", TextUse::IfEvident), ("classify", Labels)][..], &texts].concat()))
            .pairing(self.choose(&[("any", Pairing::IfEvident), ("masks", Masks), ("restore", Images)]))
            .consumer(self.choose(&[("any", Unknown), ("row", Row), ("numbers", Numbers)]), None)
            .of_edition(self.choose(&[("any", 3), ("first", 1), ("second", 2)]))
            .split_by(self.get("group").map(String::from), self.get("time").map(String::from))
            .wants_keypoints(self.has("keypoints"))
            .label_sets(list("labels"), None)
            .columns(list("columns"));
        options = self.get("target").into_iter().fold(options, OpenOptions::target);
        options = self.get("text").into_iter().fold(options, OpenOptions::text);
        Some(if self.has("predict") { options.unlabelled() } else { options })
    }
}

/// Writes the files, and gives their names.
fn write_files<'a>(files: impl Iterator<Item = &'a [u8]>) -> Option<Vec<&'a str>> {
    let mut all = BTreeMap::<&str, BTreeMap<&str, Vec<u8>>>::new();
    for file in files {
        let (name, contents) = file.split_at_checked(memchr::memchr(b'\n', file)? + 1)?;
        let name = str::from_utf8(name).ok()?.trim();
        let is_plain = !may_leave_the_folder(name.as_bytes()) && name.starts_with(char::is_alphanumeric);
        if !is_plain || name.len() > 1000 || (!is_image_name(name) && may_leave_the_folder(contents)) {
            return None;
        }
        let end = [".zip/", ".xlsx/"].iter().find_map(|mark| Some(name.find(mark)? + mark.len()));
        let (name, member) = end.map_or((name, ""), |end| (&name[..end - 1], &name[end..]));
        all.entry(name).or_default().insert(member, with_png_checksums(contents));
    }
    drop(std::fs::remove_dir_all(folder()));
    for (name, members) in &all {
        let archive = || zipped(members.iter().map(|(name, contents)| (*name, &contents[..])));
        try_write(name, &members.get("").cloned().unwrap_or_else(archive)).ok()?;
    }
    Some(all.into_keys().collect())
}

fn run(input: &[u8]) -> Option<()> {
    let mut parts = all_parts(input);
    let words = str::from_utf8(parts.next()?).ok()?.split(' ');
    let options = Options(words.map(|word| word.split_once('=').unwrap_or((word, ""))).collect());
    let (opening, names) = (options.for_opening()?, write_files(parts)?);
    let path = match names[..] {
        [] => return None,
        [only] if !options.has("folder") => folder().join(only),
        _ => folder().into(),
    };
    let data = read(&path, &opening)?;
    let (group, time) = (options.get("group"), options.get("time"));
    accepted(data.hold_out(&HoldOut { share: 0.3, seed: 0, group, time, threads: 1 })).map(drop)
}

libfuzzer_sys::fuzz_target!(init: allow_caught_library_panics(), |input: &[u8]| {
    run(input);
});
