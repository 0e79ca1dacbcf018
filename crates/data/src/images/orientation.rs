//! Which way up an image is, from the places in which Pillow finds it.

use std::io::Read;

use image::metadata::Orientation;

const ORIENTATION_TAG: u16 = 0x112;
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// A whole number in the first directory of a TIFF file or of EXIF data.
pub(super) struct Tag {
    pub value: u32,
    /// Where its lowest byte lies.
    pub at: usize,
}

pub(super) fn find_tag(tiff: &[u8], tag: u16) -> Option<Tag> {
    let is_little = tiff.starts_with(b"II*\0");
    let number = |at: usize, len: usize| {
        let (bytes, push) = (tiff.get(at..at.checked_add(len)?)?.iter(), |sum, &byte| sum << 8 | u32::from(byte));
        Some(if is_little { bytes.rfold(0, push) } else { bytes.fold(0, push) })
    };
    let directory = number(4, 4).filter(|_| is_little || tiff.starts_with(b"MM\0*"))? as usize;
    let mut entries = (0..number(directory, 2)? as usize).map(|entry| directory + 2 + 12 * entry);
    let entry = entries.find(|&entry| number(entry, 2) == Some(tag.into()))?;
    let len = match number(entry + 2, 2)? {
        3 | 8 => 2,
        4 | 9 => 4,
        _ => return None,
    };
    Some(Tag { value: number(entry + 8, len)?, at: entry + 8 + if is_little { 0 } else { len - 1 } })
}

/// EXIF data comes before XMP.
pub(super) fn of_metadata(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> Option<Orientation> {
    let in_exif = exif.and_then(|exif| find_tag(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif), ORIENTATION_TAG));
    let in_xmp = || {
        let text = String::from_utf8_lossy(xmp?);
        let digit = |rest: &str| rest.strip_prefix("=\"").or(rest.strip_prefix('>'))?.chars().next()?.to_digit(10);
        text.split("tiff:Orientation").skip(1).find_map(digit)
    };
    Orientation::from_exif(in_exif.map(|tag| tag.value).or_else(in_xmp)?.try_into().ok()?)
}

/// Whether these bytes of a PNG may hold a chunk that [`of_png`] reads.
pub(super) fn may_be_in(png: &[u8]) -> bool {
    png.windows(4).any(|kind| matches!(kind, b"eXIf" | b"iTXt" | b"tEXt" | b"zTXt"))
}

/// A PNG's metadata may follow its pixels, where decoders stop.
pub(super) fn of_png(file: &[u8]) -> Option<Orientation> {
    let (mut rest, mut exif, mut raw, mut xmp) = (file.get(8..)?, None, None, None);
    while let Some((header, body)) = rest.split_first_chunk::<8>() {
        let len = u32::from_be_bytes([header[0], header[1], header[2], header[3]]) as usize;
        let Some(chunk) = body.get(..len) else { break };
        match &header[4..] {
            b"eXIf" => exif = Some(chunk),
            kind @ (b"iTXt" | b"tEXt" | b"zTXt") => {
                xmp = chunk.strip_prefix(b"XML:com.adobe.xmp\0").map(|text| (kind, text)).or(xmp);
                raw = chunk.strip_prefix(b"Raw profile type exif\0").map(|text| (kind, text)).or(raw);
            }
            _ => {}
        }
        rest = body.get(len + 4..).unwrap_or_default();
    }
    // ImageMagick writes three lines of heading, and then hexadecimal digits.
    let raw = raw.and_then(text_of).map(|text| {
        let digits = text.split(|&byte| byte == b'\n').skip(3).flatten();
        let digits = Vec::from_iter(digits.filter_map(|&digit| char::from(digit).to_digit(16)));
        Vec::from_iter(digits.as_chunks().0.iter().map(|[high, low]| (high * 16 + low) as u8))
    });
    of_metadata(exif.or(raw.as_deref()), xmp.and_then(text_of).as_deref())
}

/// The text of a chunk, from what follows its keyword.
fn text_of((kind, body): (&[u8], &[u8])) -> Option<Vec<u8>> {
    let (is_packed, text) = match kind {
        b"tEXt" => (false, body),
        b"zTXt" => (true, body.get(1..)?),
        _ => (*body.first()? == 1, body.get(2..)?.splitn(3, |&byte| byte == 0).nth(2)?),
    };
    if !is_packed {
        return Some(text.into());
    }
    let mut unpacked = Vec::new();
    flate2::bufread::ZlibDecoder::new(text).take(MAX_TEXT_BYTES).read_to_end(&mut unpacked).ok().map(|_| unpacked)
}

/// Whether rows become columns, and then whether the stored rows and the stored columns are taken backwards.
pub(super) fn steps(orientation: Orientation) -> [bool; 3] {
    let code = orientation.to_exif();
    [code > 4, matches!(code, 3 | 4 | 6 | 7), matches!(code, 2 | 3 | 7 | 8)]
}
