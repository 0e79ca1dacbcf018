//! A JPEG file, decoded whole and in a region, at each scale.

#![no_main]

use onnxfit_jpeg::{Decoder, Jpeg, Region};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (Some(jpeg), mut decoder) = (Jpeg::open(input), Decoder::default()) else { return };
    for reduction in [1, 2, 4, 8] {
        let [height, width] = [jpeg.height(), jpeg.width()].map(|side| side.div_ceil(reduction));
        let (all, mut whole) = (Region { reduction, rows: 0..height, columns: 0..width }, Vec::new());
        let is_sound = decoder.decode(&jpeg, &all, &mut |_, row| whole.push(row.to_vec())).is_some();
        // Any bytes will do to choose the region.
        let [rows, columns] = [(height, 3), (width, 5)].map(|(side, back)| {
            let [a, b] = [back, back + 1].map(|back| usize::from(input[input.len() - back]) % side);
            a.min(b)..a.max(b) + 1
        });
        let (bytes, mut part) = (columns.start * jpeg.channels()..columns.end * jpeg.channels(), Vec::new());
        let region = Region { reduction, rows: rows.clone(), columns };
        let done = decoder.decode(&jpeg, &region, &mut |y, row| part.push((y, row.to_vec())));
        if is_sound {
            assert!(done.is_some() && whole.len() == height);
            assert_eq!(part, Vec::from_iter(rows.map(|y| (y, whole[y][bytes.clone()].to_vec()))));
        }
    }
});
