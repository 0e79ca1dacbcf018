//! The largest inputs that are read. Anything beyond is refused before memory is set aside for it.

/// Pixels in one image.
pub const MAX_PIXELS: u64 = 1 << 28;

/// Pixels along one side of an image. Resizing keeps several numbers for each.
pub(crate) const MAX_IMAGE_SIDE: u64 = 1 << 20;

/// Columns of a CSV file.
pub(crate) const MAX_CSV_COLUMNS: usize = 1 << 20;

/// Sheets of a workbook.
pub(crate) const MAX_SHEETS: usize = 256;

/// Rows of a sheet, as in Excel.
pub(crate) const MAX_SHEET_ROWS: u32 = 1 << 20;

/// Columns of a sheet, as in Excel.
pub(crate) const MAX_SHEET_COLUMNS: u32 = 1 << 14;

/// Members of a zip archive.
pub(crate) const MAX_MEMBERS: usize = 1 << 22;

/// Bytes in one row of a text table, one JSON member of a shard, or one XML, YAML or label file.
pub const MAX_ROW_BYTES: u64 = 16 << 20;

/// Bytes in one sample of an array, one member of a shard, or one image's file.
pub const MAX_SAMPLE_BYTES: u64 = 1 << 30;

/// Bytes in one batch of images, at the model's size.
pub(crate) const MAX_BATCH_BYTES: u64 = 16 << 30;

/// Axes of an array.
pub const MAX_AXES: usize = 32;

/// Distinct class names.
pub const MAX_CLASSES: usize = 1 << 18;

/// Bytes in the label of an entity, which is repeated for each of its words.
pub(crate) const MAX_ENTITY_LABEL_BYTES: usize = 256;
/// Bytes in one COCO annotation file.
pub const MAX_COCO_BYTES: u64 = 4 << 30;

/// Bytes in one file of LabelMe, CVAT, Label Studio or SQuAD, or in one table of boxes.
pub(crate) const MAX_EXPORT_BYTES: u64 = 256 << 20;

/// Pixels in the boxes of all painted masks of a CVAT file.
pub(crate) const MAX_MASK_PIXELS: u64 = 1 << 33;

/// Objects in one image.
pub const MAX_OBJECTS: usize = 1 << 16;

/// Folders within folders, and nesting in XML and YAML.
pub const MAX_DEPTH: usize = 32;

/// The bytes that a compressed file of `packed` bytes may unpack to: 1 GiB, or 200 times its size if that is more.
pub const fn max_unpacked_bytes(packed: u64) -> u64 {
    let proportional = packed.saturating_mul(200);
    if proportional > 1 << 30 { proportional } else { 1 << 30 }
}

pub(crate) fn check_sample_bytes(bytes: u64) -> Result<usize, String> {
    if bytes > MAX_SAMPLE_BYTES {
        return Err(format!("a sample of {bytes} bytes is over the limit of {MAX_SAMPLE_BYTES}"));
    }
    Ok(bytes as usize)
}

pub(crate) fn check_axes(axes: usize) -> Result<(), String> {
    if axes > MAX_AXES { Err(format!("its {axes} axes are over the limit of {MAX_AXES}")) } else { Ok(()) }
}

pub(crate) fn check_unpacked_bytes(unpacked: u64, packed: u64) -> Result<(), String> {
    let limit = max_unpacked_bytes(packed);
    if unpacked > limit {
        return Err(format!("it unpacks to more than the limit of {limit} bytes; store it uncompressed"));
    }
    Ok(())
}
