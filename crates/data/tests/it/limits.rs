//! Inputs that are too large, too deep or damaged.

use std::io::{Cursor, Write};
use std::path::Path;

use onnxfit_data::{Channels, Encoding, Error, Image, ImagePipeline, OpenOptions, open, read_labels, read_npz};

use crate::splits::{folder, opened, whole};

const MIB: usize = 1 << 20;

#[track_caller]
fn assert_refused(error: Error, words: &str) {
    assert!(error.is_bad_input() && error.to_string().contains(words), "{error}");
}

/// The first error in opening a data set and reading it.
fn fault(data: impl AsRef<Path>) -> Error {
    open(data.as_ref(), &OpenOptions::new()).and_then(|data| whole(data.train(), Encoding::default())).unwrap_err()
}

#[test]
fn a_header_of_megabytes_is_read_whole() {
    let names: Vec<String> = (0..3000).map(|column| format!("c{column:0>400}")).collect();
    let files = folder(&[("wide.csv", format!("{},label\n{}cat\n", names.join(","), "1,".repeat(3000)))]);
    let data = opened(&files);
    assert_eq!(whole(data.train(), Encoding::default()).unwrap().get("features").unwrap().shape(), [1, 3000]);
}

#[test]
fn a_table_of_too_many_columns_is_refused() {
    assert_refused(
        fault(folder(&[("wide.csv", "1,".repeat(MIB) + "1")])),
        "wide.csv: it has more than 1048576 columns",
    );
}

/// Each took a pass over all columns for each column.
#[test]
fn wide_tables_of_any_kind_open() {
    const WIDTH: usize = 30_000;
    let row = |cell: &str| Vec::from_iter((0..WIDTH).map(|at| cell.replace('#', &at.to_string()))).join(",");
    let described = |name, text: String| opened(&folder(&[(name, text)])).description().clone();

    assert_eq!(described("repeated.csv", [row("c#"), row("c#"), row("1")].join("\n")).samples, 1);
    assert_eq!(described("ids.csv", format!("{},x,y\n{},1,2", row("id"), row("1"))).left_out.len(), WIDTH);
    let flags = described("flags.csv", format!("text,{}\na b c,{}", row("c#"), row("1")));
    assert_eq!(flags.target.unwrap().shape, [WIDTH]);
}

#[test]
fn cells_that_share_a_long_text_are_refused_before_it_is_copied() {
    let link = |kind: &str, to: &str| {
        format!(r#"<Relationships><Relationship Id="a" Type="a/{kind}" Target="{to}"/></Relationships>"#)
    };
    let rows = r#"<row><c t="s"><v>0</v></c></row>"#.repeat(20_000);
    let mut book = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, xml) in [
        ("_rels/.rels", link("relationships/officeDocument", "xl/workbook.xml")),
        ("xl/workbook.xml", r#"<workbook><sheets><sheet name="a" r:id="a"/></sheets></workbook>"#.into()),
        ("xl/_rels/workbook.xml.rels", link("worksheet", "worksheets/a.xml")),
        ("xl/sharedStrings.xml", format!("<sst><si><t>{}</t></si></sst>", "a".repeat(4 * MIB))),
        ("xl/worksheets/a.xml", format!("<worksheet><sheetData>{rows}</sheetData></worksheet>")),
    ] {
        book.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        book.write_all(xml.as_bytes()).unwrap();
    }
    let files = folder(&[("a.xlsx", book.finish().unwrap().into_inner())]);
    assert_refused(fault(files), "a.xlsx: it unpacks to more than the limit");
}

#[test]
fn the_label_of_an_entity_is_limited() {
    let row = |bytes: usize| format!(r#"{{"text": "a b c", "entities": [[0, 3, "{}"]]}}"#, "L".repeat(bytes));
    let data = opened(&folder(&[("a.jsonl", [row(256), row(257)].join("\n"))]));
    let tags = data.description().target.as_ref().unwrap();
    assert_eq!((tags.classes.len(), tags.bad), (3, 1));
}

/// A file's form is told from its first bytes, which may end within a character.
#[test]
fn a_text_may_be_cut_within_a_character_at_any_length() {
    for length in 0..70 {
        let text = [b"x,label\n1,cat\n2,", "a".repeat(length).as_bytes(), &"€".as_bytes()[..2]].concat();
        assert_eq!(opened(&folder(&[("a.csv", text)])).train().len(), 2);
    }
}

#[test]
fn rows_after_a_long_gap_are_not_lost_in_silence() {
    let text = format!("x,label\n1,cat\n{}2,dog\n", "\n".repeat(17 * MIB));
    assert_refused(fault(folder(&[("gap.csv", text)])), "gap.csv, row 3: more than 16777216 bytes of empty lines");
}

#[test]
fn axes_are_limited_in_idx_and_json() {
    let images = [vec![0, 0, 8, 33], [0, 0, 0, 1].repeat(33), vec![0]].concat();
    let idx = folder(&[("a-images-idx3-ubyte", images), ("a-labels-idx1-ubyte", vec![0, 0, 8, 1, 0, 0, 0, 1, 0])]);
    assert_refused(fault(idx), "a-images-idx3-ubyte: its 33 axes are over the limit");

    let lines = format!("{{\"x\": [1], \"y\": 1}}\n{{\"x\": {}1{}, \"y\": 1}}", "[".repeat(33), "]".repeat(33));
    assert_refused(fault(folder(&[("a.jsonl", lines)])), "row 2: `x`: its 33 axes are over the limit");
}

#[test]
fn an_empty_axis_hides_no_overflow() {
    let header = format!("{{'descr': '|u1', 'fortran_order': True, 'shape': ({0}, {0}, 0)}}", 1u64 << 62);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut archive = zip::ZipWriter::new(&file);
    archive.start_file("x.npy", zip::write::SimpleFileOptions::default()).unwrap();
    let npy = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    archive.write_all(&npy).unwrap();
    archive.finish().unwrap();
    assert_refused(read_npz(&file).unwrap_err(), "array `x`: its shape [4611686018427387904,");
}

#[test]
fn json_in_a_shard_is_no_larger_than_a_row() {
    let (mut shard, long) = (tar::Builder::new(Vec::new()), format!("{{\"x\": 1, \"y\": 1}}{}", " ".repeat(16 * MIB)));
    for (name, json) in [("a.json", long.trim()), ("b.json", &long)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(json.len() as u64);
        shard.append_data(&mut header, name, json.as_bytes()).unwrap();
    }
    let error = fault(folder(&[("a.tar", shard.into_inner().unwrap())]));
    assert_refused(error, "sample b: `x`: its 16777232 bytes of JSON are over the limit");
}

#[test]
fn a_thread_of_an_image_is_refused() {
    let strip = |width| Image::decode(&[format!("P5 {width} 1 255\n").as_bytes(), &vec![0; width]].concat(), "a.pgm");
    assert_eq!(strip(MIB).unwrap().width(), MIB);
    assert_refused(strip(MIB + 1).unwrap_err(), "a.pgm: the image's 1048577x1 pixels are over the limit of 1048576");
}

#[test]
fn small_images_make_no_batch_beyond_the_limit() {
    let names = Vec::from_iter((0..17).map(|number| format!("cat/{number}.pgm")));
    let files = folder(&Vec::from_iter(names.iter().map(|name| (name.as_str(), "P5 1 1 255\n\0"))));
    let encoding = Encoding::default().images(ImagePipeline::new(16384, 16384, Channels::Gray));
    let error = whole(opened(&files).train(), encoding).unwrap_err();
    assert_refused(error, "a batch of 17 images of 1073741824 bytes is over the limit");
}

#[test]
fn a_list_of_labels_keeps_to_the_limits() {
    let files = folder(&[("many.txt", "a\n".repeat((1 << 18) + 1)), ("long.txt", "a".repeat(16 * MIB + 1))]);
    assert_refused(read_labels(files.path().join("many.txt")).unwrap_err(), "262145 classes are over the limit");
    assert_refused(read_labels(files.path().join("long.txt")).unwrap_err(), "16777217 bytes are over the limit");
}

#[test]
fn a_name_that_is_too_long_is_bad_input() {
    let name = "a".repeat(300);
    assert_refused(fault(&name), &name);
}

#[test]
fn braces_stand_for_no_more_than_fits_in_memory() {
    let files = folder(&[("1.csv", "x,label\n1,cat")]);
    assert_refused(fault(files.path().join(format!("{{{}..1}}.csv", "0".repeat(70_000)))), "no file has this name");
    assert_refused(fault(files.path().join(format!("{{1..99999}}{}", "a".repeat(1000)))), "bytes of names");
}

#[cfg(unix)]
#[test]
fn links_that_double_the_paths_at_each_level_are_refused() {
    let files = folder(&[("20/a.csv", "x,label\n1,cat")]);
    let level = |level: usize| files.path().join(level.to_string());
    for depth in 0..20 {
        std::fs::create_dir(level(depth)).unwrap();
        for name in ["left", "right"] {
            std::os::unix::fs::symlink(level(depth + 1), level(depth).join(name)).unwrap();
        }
    }
    assert_refused(fault(level(0)), "20: links lead to this folder by more than 1024 paths");
}

#[cfg(feature = "parquet")]
mod parquet_files {
    use parquet::data_type::Int32Type;
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    use super::*;

    /// Nine rows of a label, and of a number at the bottom of so many optional levels.
    fn nested(levels: usize) -> Vec<u8> {
        let (opening, closing) = ("optional group g {".repeat(levels - 1), "}".repeat(levels - 1));
        let schema = format!("message m {{ required int32 label (INT_8); {opening} optional int32 x; {closing} }}");
        let schema = parse_message_type(&schema).unwrap().into();
        let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
        let mut group = file.next_row_group().unwrap();
        for definitions in [None, Some(&[levels as i16; 9][..])] {
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<Int32Type>().write_batch(&[7; 9], definitions, None).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
        file.into_inner().unwrap()
    }

    #[test]
    fn a_deep_schema_is_refused_before_it_is_built() {
        assert_eq!(opened(&folder(&[("a.parquet", nested(64))])).train().len(), 9);
        assert_refused(fault(folder(&[("a.parquet", nested(65))])), "a.parquet: its columns are nested more than 64");
    }

    #[test]
    fn a_page_that_claims_too_many_values_is_refused() {
        // The header of the dictionary or the data, and its first field: twice the number of values.
        for count in [[0x4c, 0x15, 2], [0x2c, 0x15, 18]] {
            let mut file = nested(1);
            let start = file.windows(3).position(|bytes| bytes == count).unwrap();
            file[start + 2] = 120;
            assert_refused(fault(folder(&[("a.parquet", file)])), "column \"label\" cannot hold its 60 values");
        }
    }

    #[test]
    fn an_impossible_level_is_damage() {
        let mut file = nested(2);
        // The levels take 2 bytes: twice the length of a run, and its level.
        let run = file.windows(6).position(|bytes| bytes == [2, 0, 0, 0, 18, 2]).unwrap();
        file[run + 5] = 3;
        assert_refused(fault(folder(&[("a.parquet", file)])), "column \"g.x\" is damaged");
    }
}
