//! Refusing options that cannot work, before any file is read.

use onnxfit_data::Location;

use super::{EvalOptions, TrainOptions};
use crate::paths::{is_model_name, refuse_url};
use crate::{Error, Result};

impl EvalOptions {
    pub(crate) fn check(&self) -> Result<()> {
        if self.output.is_some() && self.loss_output.is_some() {
            return Err(Error::input("give --output or --loss-output, not both"));
        }
        for (name, file) in [("--labels", &self.labels), ("--tokenizer", &self.tokenizer)] {
            file.iter().try_for_each(|file| refuse_url(name, file))?;
        }
        self.check_ranges()
    }
}

impl TrainOptions {
    pub(crate) fn check(&self) -> Result<()> {
        self.common.check()?;
        self.check_ranges()?;
        self.out.iter().try_for_each(|out| refuse_url("--out", out))?;
        if self.resume == Some(true) && self.out.is_none() {
            return Err(Error::input("--resume needs --out, to say which run to resume, as in --out runs/photos"));
        }
        if let Some(file) = self.out.as_ref().filter(|out| is_model_name(out) && !out.is_dir()) {
            let file = file.display();
            return Err(Error::input(format!("--out names a folder, not {file}; the model is best.onnx in it")));
        }
        let is_share = |path: &&Location| {
            let number = path.to_str().and_then(|text| text.trim_end_matches('%').parse::<f64>().ok());
            number.is_some() && !path.exists()
        };
        if let Some(share) = self.val.iter().flatten().find(is_share) {
            let share = share.display();
            return Err(Error::input(format!(
                "--val names data, not a share of {share}; without it, a tenth is held out"
            )));
        }
        Ok(())
    }
}
