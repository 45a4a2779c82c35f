//! The settings, as libfabric lists them and as a domain chooses them.

use std::env;

use tagwire::{JobKey, Options, catalog};

use crate::abi::*;
use crate::libfabric;

/// Lists each `TAGWIRE_X` in `fi_info -e`, as `FI_TAGWIRE_X`.
pub fn define() {
    for setting in catalog::settings() {
        let default = match setting.default {
            "" => "none",
            default => default,
        };
        let (name, help, kind) = (setting.name, setting.help, setting.kind);
        let help = format!("{help} It takes {kind} (default: {default}). The same as {name}.");
        libfabric::define_setting(name.trim_start_matches("TAGWIRE_"), &help);
    }
}

/// The options of every endpoint. `FI_TAGWIRE_X` overrides `TAGWIRE_X`.
pub fn options() -> Options {
    let settings = catalog::settings().into_iter();
    let options = settings.fold(Options::new(), |options, setting| {
        match env::var_os(format!("FI_{}", setting.name)) {
            Some(value) => options.set(setting.name, value.display()),
            None => options,
        }
    });
    match devices_beside_the_pml(&options) {
        Some(devices) => options.devices(&devices),
        None => options,
    }
}

/// Beside our PML we carry only windows, but Open MPI opens us first. So we leave `xdp`, which
/// serves one endpoint on an interface, to the PML.
fn devices_beside_the_pml(options: &Options) -> Option<String> {
    env::var_os("OMPI_MCA_pml").filter(|pml| pml == "tagwire")?;
    let mut known = catalog::settings().into_iter();
    let devices = known.find(|setting| setting.name == "TAGWIRE_DEVICES")?;
    let list = options.settings().ok()?.text(devices).to_ascii_lowercase();
    list.contains("xdp").then(|| list.replace("xdp", "udp"))
}

/// What a domain's attributes add to the settings.
#[derive(Clone)]
pub struct Choices {
    options: Options,
    /// Its authorization key, which serves as the job key.
    key: Option<JobKey>,
}

impl Choices {
    /// `card` is the domain's name, unless that is the usual one.
    pub fn new(card: Option<&str>, key: Option<JobKey>) -> Result<Self> {
        let options = key.into_iter().fold(options(), Options::job_key);
        let options = match card {
            None => options,
            Some(card) => (options.card(card))
                .map_err(|error| refuse!(FI_EINVAL, "there is no domain {card:?}: {error}"))?,
        };
        Ok(Self { options, key })
    }

    /// Has reads and writes take the same way as sends.
    pub fn keep_accesses_behind_sends(&mut self) {
        self.options = self.options().set("TAGWIRE_RDMA_ONE_SIDED", "off");
    }

    pub fn options(&self) -> Options {
        self.options.clone()
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Fails if an endpoint or a region names another key than its domain's.
    pub fn check_key(&self, bytes: Buffer, len: usize) -> Result {
        match authorization_key(bytes, len)? {
            Some(key) if Some(key) != self.key => Err(refuse!(
                FI_EINVAL,
                "a domain has one authorization key, which it must be opened with"
            )),
            _ => Ok(()),
        }
    }
}

/// Reads the two fields that hold a key.
pub fn authorization_key(bytes: Buffer, len: usize) -> Result<Option<JobKey>> {
    if len == 0 || bytes.is_null() {
        return Ok(None);
    }
    match len == size_of::<JobKey>() {
        true => Ok(Some(JobKey(bytes.cast().read()?))),
        false => Err(refuse!(
            FI_EINVAL,
            "an authorization key has 16 bytes, not {len}"
        )),
    }
}
