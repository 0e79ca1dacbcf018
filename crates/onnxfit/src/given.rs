//! What a program can give in the place of a file: its own data and its own loss.

use std::path::Path;

use onnxfit_data::{ChunkReader, InMemory, Location};
use onnxfit_onnx::Model;
use onnxfit_tasks::own::{LossGraph, LossSource, OUTPUT, TARGET};

use crate::session::Builder;
use crate::{Result, Tensor};

/// A data set for [`train`](crate::train), [`evaluate`](crate::evaluate) or [`predict`](crate::predict). Any path,
/// glob or URL converts to one.
#[derive(Clone, Debug)]
pub struct Data(pub(crate) Location);

impl Data {
    /// The samples of a reader, whose tensors have the names of the model's inputs, and `target`. It is looked through
    /// before a run, to find the classes and to hold out a part. It may give [texts](crate::data::text_column) and
    /// [images](crate::data::image_column) too.
    pub fn reader(reader: impl ChunkReader) -> Self {
        Self(Location::of_reader("reader", reader))
    }

    /// Tensors with a row for each sample, named as a [reader](Self::reader)'s are.
    pub fn arrays(arrays: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Result<Self> {
        Ok(Self(Location::of_reader("arrays", InMemory::new(arrays)?)))
    }

    /// Texts to predict.
    pub fn texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(Location::of_texts("texts", None, texts.into_iter().map(Into::into).collect()))
    }

    /// A table of one column of strings, under a name for messages.
    #[doc(hidden)]
    pub fn column(name: &str, column: String, cells: Vec<String>) -> Self {
        Self(Location::of_texts(name, Some(column), cells.into()))
    }

    /// A temporary file or folder, which is read as if it lay in the working folder.
    #[doc(hidden)]
    pub fn copy(path: &Path) -> Self {
        Self(Location::of_copy(path))
    }
}

impl<P: AsRef<Path>> From<P> for Data {
    fn from(path: P) -> Self {
        Self(path.as_ref().into())
    }
}

/// For [`TrainOptions::val`](crate::TrainOptions::val).
impl From<Data> for Location {
    fn from(data: Data) -> Self {
        data.0
    }
}

/// A loss of your own, for a classifier or a regressor.
#[derive(Clone, Debug)]
pub struct Loss(pub(crate) LossSource);

impl Loss {
    /// `build` gets the names of the model's output and of the target, and gives that of the loss. If that has several
    /// elements, the loss is their mean. Classes are `int64`, and lack the output's class axis.
    pub fn new(build: impl FnOnce(&mut Builder, &str, &str) -> String) -> Result<Self> {
        let mut builder = Builder::new();
        let [output, target] = [OUTPUT, TARGET].map(|name| builder.untyped_input(name));
        let loss = build(&mut builder, &output, &target);
        Ok(Self(LossGraph::new(&builder.graph_of(&loss)?)?.into()))
    }

    /// As [`new`](Self::new), but `build` is called once the model has its head, so it can ask for
    /// [any value's type](Builder::type_of). It is called again for each other shape of a sample.
    pub fn with_shapes(build: impl Fn(&mut Builder, &str, &str) -> Result<String> + Send + Sync + 'static) -> Self {
        Self(LossSource::deferred(move |types| {
            let mut builder = Builder::new();
            let [output, target] = [(OUTPUT, &types[0]), (TARGET, &types[1])].map(|(name, ty)| {
                let shape = [-1].into_iter().chain(ty.shape.iter().map(|&size| size as i64));
                builder.input(name, ty.dtype, &Vec::from_iter(shape))
            });
            let loss = build(&mut builder, &output, &target)?;
            LossGraph::new(&builder.graph_of(&loss)?)
        }))
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        crate::paths::refuse_url("--loss", path)?;
        Ok(Self(LossGraph::new(&Model::load(path)?)?.into()))
    }
}
