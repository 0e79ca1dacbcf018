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
        self.check_split()
    }

    fn check_split(&self) -> Result<()> {
        let (sets, share) = (self.val.as_ref().map_or(0, Vec::len), self.held_out_share()?);
        let column = [("--group", &self.group), ("--time", &self.time)].into_iter().find(|(_, name)| name.is_some());
        let cause = match column {
            _ if sets > 1 && self.has_no_validation() => "--val none cannot go with other validation data".into(),
            _ if sets > 1 && share.is_some() => "a share to hold out cannot go with another --val".into(),
            Some((option, _)) if sets > 0 && share.is_none() => {
                format!("{option} says how to hold out a share, so --val can only be one, such as 0.2")
            }
            _ => return Ok(()),
        };
        Err(Error::input(cause))
    }

    pub(crate) fn has_no_validation(&self) -> bool {
        self.val.iter().flatten().any(|path| path.as_os_str().eq_ignore_ascii_case("none"))
    }

    /// The share that `--val` gives, as `0.2` or `20%`. A file or a folder of such a name comes first.
    pub(crate) fn held_out_share(&self) -> Result<Option<f64>> {
        let as_share = |path: &Location| {
            let text = path.to_str().filter(|_| !path.exists())?;
            let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
            Some((percent.map(|percent| percent / 100.0).or(text.parse().ok())?, text.to_owned()))
        };
        match self.val.iter().flatten().find_map(as_share) {
            Some((share, _)) if share > 0.0 && share < 1.0 => Ok(Some(share)),
            Some((_, text)) => Err(Error::input(format!(
                "--val {text}: a share lies between 0 and 1, as 0.2 or 20% does; --val none holds out nothing"
            ))),
            None => Ok(None),
        }
    }
}
