//! `onnxfit devices`.

use onnxfit::{DeviceInfo, Error, Result};

/// The arguments of `onnxfit devices`.
#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

/// The text to print.
pub fn run(args: &Args) -> Result<String> {
    let devices = onnxfit::devices()?;
    if args.json {
        return Ok(serde_json::to_string_pretty(&devices).map_err(Error::internal)? + "\n");
    }
    let line = |DeviceInfo { device, name, kind, api, driver, .. }: &DeviceInfo| {
        let details = api.map(|api| format!("  {kind}, {api} {}", driver.as_deref().unwrap_or_default()));
        format!("{:<6} {name}{}\n", device.to_string(), details.unwrap_or_default().trim_end())
    };
    Ok(devices.iter().map(line).collect::<String>() + if devices.len() == 1 { "No GPU was found.\n" } else { "" })
}
