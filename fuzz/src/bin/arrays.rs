//! Two arrays, as IDX files or as the NPY members of an NPZ file; or a whole NPZ file.

#![no_main]

use onnxfit_data::OpenOptions;
use onnxfit_fuzz::{parts, read, write, zipped};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [samples, target] = parts(input);
    let npz = match input {
        [b'P', b'K', ..] => input.to_vec(),
        [0x93, ..] => zipped([("x.npy", samples), ("target.npy", target)]),
        _ => {
            write("idx/train-images-idx3-ubyte", samples);
            return drop(read(write("idx/train-labels-idx1-ubyte", target).parent().unwrap(), &OpenOptions::new()));
        }
    };
    let path = write("arrays.npz", &npz);
    read(&path, &OpenOptions::new());
    assert!(onnxfit_data::read_npz(path).err().is_none_or(|error| error.is_bad_input()));
});
