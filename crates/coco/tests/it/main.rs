//! Tests through the public interface. Those that compare with pycocotools are in `tests/coco`.

mod masks;
mod messy;
mod streaming;
