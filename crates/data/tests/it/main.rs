//! Tests of the loader and of data sets. Those against NumPy, Pillow, PyArrow and an S3 server are in Python.

mod faults;
mod fields;
mod limits;
mod numbers;
mod objects;
mod order;
mod splits;
