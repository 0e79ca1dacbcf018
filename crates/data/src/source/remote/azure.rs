//! Azure's connection strings, which `object_store` does not read.

use std::collections::HashMap;

use super::store::Settings;

/// Adds what `AZURE_STORAGE_CONNECTION_STRING` says, unless the other variables name another account.
pub(super) fn with_connection_string(mut settings: Settings) -> Settings {
    let Some(text) = settings.remove("azure_storage_connection_string") else { return settings };
    let fields = text.split(';').filter_map(|field| field.split_once('='));
    let fields: HashMap<_, _> = fields.map(|(name, value)| (name.trim().to_lowercase(), value.trim())).collect();
    let field = |name: &str| fields.get(name).map(|&value| value.to_owned());
    // One that holds a signature may have the account's name only in its endpoint.
    let host = |endpoint: String| Some(endpoint.split_once("://")?.1.split(['.', ':', '/']).next()?.to_owned());
    let account = field("accountname").or_else(|| host(field("blobendpoint")?));
    if settings.get("azure_storage_account_name").is_some_and(|own| Some(own) != account.as_ref()) {
        return settings;
    }
    let endpoint = field("blobendpoint").or_else(|| {
        let protocol = field("defaultendpointsprotocol").unwrap_or("https".into());
        Some(format!("{protocol}://{}.blob.{}", account.as_ref()?, field("endpointsuffix")?))
    });
    for (name, value) in [
        ("azure_storage_account_name", account),
        ("azure_storage_account_key", field("accountkey")),
        ("azure_storage_sas_token", field("sharedaccesssignature")),
        ("azure_storage_endpoint", endpoint),
        ("azure_storage_use_emulator", field("usedevelopmentstorage")),
    ] {
        if let Some(value) = value {
            settings.entry(name.into()).or_insert(value);
        }
    }
    settings
}
