//! Ground truth and placements. The readers' forms, and masks, are compared with pycocotools in Python.

use onnxfit_coco::{Detection, Evaluator, Geometry, Id, IouType, Params};
use onnxfit_data::{
    Augment, BOXES, COUNTS, Channels, Encoding, Image, ImagePipeline, Loader, LoaderOptions, ObjectTarget, OpenOptions,
    Placement, Resize, TARGET, Target, open,
};
use serde_json::json;
use tempfile::TempDir;

use crate::splits::{folder, opened, whole};

fn png(height: usize, width: usize) -> Vec<u8> {
    Image::new(height, width, 1, vec![0; height * width]).unwrap().to_png()
}

fn letterbox() -> ImagePipeline {
    let mut pipeline = ImagePipeline::new(24, 32, Channels::Gray);
    pipeline.resize = Resize::Letterbox;
    pipeline
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

/// Images of many sizes with one object each, and a crowd in every other.
fn coco(count: usize) -> TempDir {
    let (mut files, mut images, mut annotations) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..count {
        let (id, height, width) = (1000 - index, 20 + index % 50, 70 - index % 45);
        files.push((format!("{index}.png"), png(height, width)));
        images.push(json!({"id": id, "file_name": format!("{index}.png"), "height": height, "width": width}));
        let category = if index % 3 == 0 { 7 } else { 2 };
        annotations.push(json!({"image_id": id, "category_id": category, "bbox": [index % 9, 3, 11, 14], "area": 154}));
        if index % 2 == 0 {
            annotations.push(json!({"image_id": id, "category_id": 2, "bbox": [0, 0, 9, 9], "area": 81, "iscrowd": 1}));
        }
    }
    let categories = json!([{"id": 7, "name": "ant"}, {"id": 2, "name": "bee"}]);
    let truth = json!({"images": images, "annotations": annotations, "categories": categories});
    files.push(("truth.json".into(), truth.to_string().into()));
    folder(&files.iter().map(|(name, contents)| (name.as_str(), contents)).collect::<Vec<_>>())
}

#[test]
fn a_batchs_own_boxes_score_full_marks_on_either_side_of_a_held_out_tenth() {
    let folder = coco(300);
    let data = opened(&folder);
    assert_eq!(data.description().target.as_ref().unwrap().labels(), ["bee", "ant"]);
    let classes = names(&["ant", "wasp", "bee"]);
    let encoding = Encoding::new(Target::Objects(ObjectTarget::new(classes.clone()))).images(letterbox());
    let (train, validation) = data.for_training(1);
    for part in [train, validation.unwrap()] {
        let truth = part.truth(&classes).unwrap();
        assert!(truth.categories().iter().map(|category| category.id.clone()).eq([7, 1, 2].map(Id::Integer)));
        assert_eq!(truth.images().len() as u64, part.len());
        let evaluator = Evaluator::new(truth, Params::new(IouType::Bbox)).unwrap();
        let mut matches = evaluator.start();
        for batch in Loader::new(part.reader(&encoding).unwrap(), LoaderOptions::new(16)).unwrap().batches() {
            let batch = batch.unwrap();
            assert!(batch.inputs().map(|(name, _)| name).eq(["image"]));
            assert_eq!(batch.get(COUNTS).unwrap().to_vec::<i64>(), vec![1; batch.len()]);
            let (boxes, labels) =
                (batch.get(BOXES).unwrap().to_vec::<f64>(), batch.get(TARGET).unwrap().to_vec::<i64>());
            for (sample, &corners) in boxes.as_chunks().0.iter().enumerate() {
                let placement = Placement::of(&batch, sample).unwrap();
                let [x1, y1, x2, y2] = placement.to_original(corners);
                let geometry = Geometry::from_box([x1, y1, x2 - x1, y2 - y1]);
                let detection = Detection::new(placement.index, labels[sample] as usize, 0.5, geometry);
                evaluator.add(&mut matches, placement.index, &[detection]).unwrap();
            }
        }
        assert!(evaluator.finish(&matches).unwrap().stats()[0] > 0.9999);
    }
}

#[test]
fn threads_that_share_a_batch_change_no_bit() {
    let folder = coco(40);
    let mut pipeline = letterbox();
    pipeline.augment = Augment::for_objects();
    let encoding = Encoding::new(Target::Objects(ObjectTarget::new(names(&["ant", "bee"])))).images(pipeline);
    let epoch = |threads| {
        let options = LoaderOptions::new(16).threads(threads).cache_size(0);
        let mut loader = Loader::new(opened(&folder).for_training(1).0.reader(&encoding).unwrap(), options).unwrap();
        Vec::from_iter(loader.batches().map(|batch| batch.unwrap().tensors().to_vec()))
    };
    assert_eq!([epoch(2), epoch(64)], [epoch(0), epoch(0)]);
}

#[test]
fn a_class_that_is_not_asked_for_is_named_before_training() {
    let folder = coco(3);
    let data = opened(&folder);
    let target = Target::Objects(ObjectTarget::new(names(&["bee"])));
    let message = data.train().check_targets(&target).unwrap_err().to_string();
    assert!(message.contains("truth.json, image 1000: the label \"ant\" is not one of the 1 classes"), "{message}");
    assert!(data.train().truth(&names(&["bee"])).is_err());
    assert!(data.train().check_targets(&Target::Real).unwrap_err().to_string().contains("`detect`"));
}

#[test]
fn unlabelled_images_have_placements() {
    let folder = folder(&[("photo.png", png(96, 32))]);
    let data = open(folder.path().join("photo.png"), &OpenOptions::new().unlabelled()).unwrap();
    let batch = whole(data.train(), Encoding::default().images(letterbox()).placements()).unwrap();
    let placement = Placement::of(&batch, 0).unwrap();
    assert_eq!((placement.height, placement.width), (96, 32));
    assert_eq!(placement.to_input([0.0, 0.0, 32.0, 96.0]), [12.0, 0.0, 20.0, 24.0]);
    assert_eq!(placement.to_original([0.0, 6.0, 16.0, 30.0]), [0.0, 24.0, 16.0, 96.0]);
}

fn voc(x2: u32) -> TempDir {
    let object = |name: &str, difficult: u32, x2: u32| {
        let corners = format!("<xmin>2</xmin><ymin>3</ymin><xmax>{x2}</xmax><ymax>9</ymax>");
        format!("<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>{corners}</bndbox></object>")
    };
    let objects = [object("dog", 0, x2), object("cat", 1, 8), object("cat", 0, 2)].concat();
    folder(&[("000012.xml", format!("<annotation>{objects}</annotation>").into_bytes()), ("000012.png", png(10, 20))])
}

#[test]
fn a_difficult_object_is_a_crowd_and_a_box_with_no_area_is_gone() {
    let truth = opened(&voc(7)).train().truth(&names(&["cat", "dog"])).unwrap();
    assert_eq!(truth.images()[0].id, Id::Integer(12));
    let objects: Vec<_> = truth.annotations().iter().map(|a| (a.category, a.crowd, a.geometry.bbox.unwrap())).collect();
    assert_eq!(objects, [(1, false, [2.0, 3.0, 5.0, 6.0]), (0, true, [2.0, 3.0, 6.0, 6.0])]);
}

#[test]
fn only_the_first_edition_scores_a_difficult_object_as_a_region() {
    for is_first in [false, true] {
        let files = voc(7);
        let data = open(files.path(), &OpenOptions::new().of_edition(if is_first { 1 } else { 3 })).unwrap();
        assert_eq!(data.train().truth(&names(&["cat", "dog"])).unwrap().annotations()[1].difficult, !is_first);
    }
}

#[test]
fn edited_annotations_are_refused_on_resume() {
    let loader = |x2| {
        let reader = opened(&voc(x2)).train().reader(&Encoding::default().images(letterbox())).unwrap();
        Loader::new(reader, LoaderOptions::new(1)).unwrap()
    };
    let state = loader(7).state();
    loader(7).load_state(&state).unwrap();
    assert!(loader(8).load_state(&state).unwrap_err().to_string().contains("the checksum of the annotations"));
}
