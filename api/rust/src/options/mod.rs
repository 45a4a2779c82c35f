//! How an endpoint is opened.

mod card;
mod devices;
mod logger;
mod site;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, fmt};

use tagwire_core::address::Routes;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Config, Domain, Error, ErrorKind, JobKey, Platform, Result, error};

use crate::system::HostPlatform;
use crate::{Devices, Endpoint, catalog, diagnosis, raw};
pub(crate) use logger::show_warnings;

const PREFIX: &str = "TAGWIRE_";

static JOB_KEY: Setting = Setting {
    name: "TAGWIRE_JOB_KEY",
    kind: Kind::Text("32 hexadecimal digits or a UUID"),
    default: "",
    help: "A secret that admits its holders to each other's endpoints, even without their full \
           addresses. It is never printed.",
};

pub(crate) static SETTINGS: &[&Setting] =
    &[&devices::DEVICES, &JOB_KEY, &site::CONFIG, &logger::LOG];

/// Choices for an [`Endpoint`]. What is not chosen here comes from the `TAGWIRE_*` variables of
/// the environment, then from the site file, and then from the defaults. Values are checked when
/// the options are used.
///
/// ```
/// let endpoint = tagwire::Options::new()
///     .devices("self,shm")
///     .set("TAGWIRE_SILENCE_TIMEOUT", "5min")
///     .open()?;
/// # Ok::<(), tagwire::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    ignores_env: bool,
    chosen: Vec<(String, String)>,
    domain: Option<Domain>,
    choose_id: Option<fn(&Routes, u64) -> u64>,
}

impl Options {
    /// Options that choose nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves the environment unread, and the site file unless one is chosen here.
    pub fn ignore_env(mut self) -> Self {
        self.ignores_env = true;
        self
    }

    /// Chooses the value of any setting. The name may leave out `TAGWIRE_`, and its letter case
    /// does not matter. An empty value chooses the default.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.chosen.push((full_name(name), value.to_string()));
        self
    }

    /// Chooses the devices, in order of preference and divided by commas.
    pub fn devices(self, list: &str) -> Self {
        self.set(devices::DEVICES.name, list)
    }

    /// Chooses the job key.
    pub fn job_key(self, key: JobKey) -> Self {
        let number = u128::from_be_bytes(key.0);
        self.set(JOB_KEY.name, format_args!("{number:032x}"))
    }

    /// Shares memory regions with the other endpoints of `domain`.
    pub fn domain(mut self, domain: Domain) -> Self {
        self.domain = Some(domain);
        self
    }

    /// Derives the endpoint's id from its routes and a random number, for interfaces whose
    /// addresses are only 64 bits long.
    #[doc(hidden)]
    pub fn choose_id(mut self, choose: fn(&Routes, u64) -> u64) -> Self {
        self.choose_id = Some(choose);
        self
    }

    /// Opens an endpoint. A device that is not usable is skipped, and its reason logged; it is an
    /// error if that leaves none but `self`.
    pub fn open(&self) -> Result<Endpoint> {
        self.open_with(&self.config()?)
    }

    pub(crate) fn open_with(&self, config: &Config) -> Result<Endpoint> {
        let (platform, devices) = self.open_parts(&config.settings)?;
        let mut endpoint = Endpoint::new(config, platform, devices)?;
        let (observer, tracer) = diagnosis::equip(&config.settings, &endpoint.address())?;
        endpoint.observe(observer, tracer);
        Ok(endpoint)
    }

    /// Like [`open`](Self::open), but gives the bare engine, for bindings to other languages.
    #[doc(hidden)]
    pub fn open_engine(&self) -> Result<raw::Engine> {
        let config = self.config()?;
        let (platform, devices) = self.open_parts(&config.settings)?;
        let mut engine = raw::Engine::new(&config, platform, devices)?;
        let (observer, tracer) = diagnosis::equip(&config.settings, engine.address())?;
        engine.observe(observer, tracer);
        Ok(engine)
    }

    /// Opens a fresh platform and devices, with which an endpoint
    /// [restarts](tagwire_core::Endpoint::restart) from a checkpoint.
    pub fn open_devices(&self) -> Result<(Arc<dyn Platform>, Devices)> {
        self.open_parts(&self.config()?.settings)
    }

    fn open_parts(&self, settings: &Settings) -> Result<(Arc<dyn Platform>, Devices)> {
        logger::install(settings)?;
        let platform: Arc<dyn Platform> = Arc::new(HostPlatform::new()?);
        let devices = devices::open(settings, &platform).map_err(|error| self.blame(error))?;
        Ok((platform, devices))
    }

    /// The checked settings that an endpoint would get. The job key is not among them.
    pub fn settings(&self) -> Result<Settings> {
        Ok(self.config()?.settings)
    }

    /// Everything that these options choose, checked.
    #[doc(hidden)]
    pub fn config(&self) -> Result<Config> {
        diagnosis::guess_rank();
        let (settings, _) = self.gather()?;
        self.check(settings).map_err(|error| self.blame(error))
    }

    /// Where each setting that does not have its default comes from.
    #[doc(hidden)]
    pub fn origins(&self) -> Result<BTreeMap<String, Origin>> {
        Ok(self.gather()?.1)
    }

    /// Lays the site file, the environment and our own choices over each other.
    fn gather(&self) -> Result<(Settings, BTreeMap<String, Origin>)> {
        let known = catalog::settings();
        let unknown = |name: &str| {
            let names = known.iter().map(|setting| setting.name);
            let suggestion = || catalog::suggestion(name, names.clone());
            (!names.clone().any(|known| known == name)).then(suggestion)
        };
        let inherited = environment().filter(|_| !self.ignores_env);
        let inherited = inherited.map(|(name, value)| (name, value, Origin::Environment));
        let own = (self.chosen.iter().cloned()).map(|(name, value)| (name, value, Origin::Program));
        let upper: Vec<_> = inherited.chain(own).collect();
        let file = upper.iter().rfind(|(name, ..)| name == site::CONFIG.name);
        let lower = match file
            .map(|(_, path, _)| path.trim())
            .filter(|it| !it.is_empty())
        {
            None if self.ignores_env => Vec::new(),
            path => site::read(path)?,
        };
        let lower = (lower.into_iter()).map(|it| (it.name, it.value, Origin::File(it.place)));

        let (mut settings, mut origins) = (Settings::default(), BTreeMap::new());
        for (name, value, origin) in lower.chain(upper) {
            match (unknown(&name), origin) {
                (None, origin) => {
                    settings.set(&name, &value);
                    origins.insert(name, origin);
                }
                (Some(hint), Origin::Program) => {
                    return Err(error!(Invalid, "{name} is not a setting{hint}"));
                }
                // One file may serve several versions.
                (Some(hint), Origin::File(place)) => {
                    warn_once(format!(
                        "{place}: {name} is not a setting and is ignored{hint}"
                    ));
                }
                (Some(hint), _) => {
                    warn_once(format!("{name} is not a setting and is ignored{hint}"))
                }
            }
        }
        origins.retain(|name, _| settings.names().any(|chosen| chosen == name));
        Ok((settings, origins))
    }

    fn check(&self, mut settings: Settings) -> Result<Config> {
        (catalog::settings().iter()).try_for_each(|known| settings.check(known))?;
        devices::listed(&settings)?;
        logger::level(&settings)?;
        diagnosis::check(&settings)?;
        let mut config = Config::default();
        config.job_key = take_job_key(&mut settings)?;
        config.settings = settings;
        config.domain = self.domain.clone();
        config.choose_id = self.choose_id;
        Ok(config)
    }

    /// Adds its place in the site file to an error that rejects the value of a setting.
    fn blame(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Invalid {
            return error;
        }
        let (text, origins) = (error.to_string(), self.origins().unwrap_or_default());
        let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        match words
            .find(|word| word.starts_with(PREFIX))
            .and_then(|name| origins.get(name))
        {
            Some(Origin::File(place)) => error!(Invalid, "{place}: {error}"),
            _ => error,
        }
    }
}

/// What chose the value of a setting.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The site file, at this place.
    File(String),
    /// A variable.
    Environment,
    /// [`Options::set`].
    Program,
}

/// Shows which settings were chosen but not their values, one of which may be the job key.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.chosen.iter().map(|(name, _)| name).collect();
        f.debug_struct("Options")
            .field("ignores_env", &self.ignores_env)
            .field("chosen", &names)
            .finish_non_exhaustive()
    }
}

/// The name of a setting's variable, from any form of it.
fn full_name(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase();
    format!("{PREFIX}{}", name.strip_prefix(PREFIX).unwrap_or(&name))
}

fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = env::vars_os().map(move |(name, value)| (text(name), text(value)));
    variables.filter(|(name, _)| name.starts_with(PREFIX))
}

fn take_job_key(settings: &mut Settings) -> Result<Option<JobKey>> {
    let key = settings.chosen(&JOB_KEY).map(str::parse).transpose();
    settings.set(JOB_KEY.name, "");
    key.map_err(|cause| error!(Invalid, "{} is not valid: {cause}", JOB_KEY.name))
}

fn warn_once(warning: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut given = GIVEN.lock().unwrap_or_else(PoisonError::into_inner);
    if given.insert(warning.clone()) {
        diagnosis::print(format_args!("warning: {warning}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(name: &str, value: &str) -> String {
        let options = Options::new().ignore_env().set(name, value);
        options.settings().err().unwrap().to_string()
    }

    #[test]
    fn every_default_is_valid() {
        let mut options = Options::new().ignore_env();
        for setting in catalog::settings().into_iter().skip(1) {
            assert!(setting.name.starts_with(PREFIX) && setting.help.ends_with('.'));
            // A site file that is named must exist.
            if setting.name != site::CONFIG.name {
                options = options.set(setting.name, setting.default);
            }
        }
        assert_eq!(options.settings().err(), None);
    }

    #[test]
    fn mistakes_are_named_with_their_remedy() {
        assert!(complaint("devcies", "shm").ends_with("did you mean TAGWIRE_DEVICES?"));
        assert!(complaint("devices", "self,smh").ends_with("did you mean shm?"));
        assert!(complaint("devices", ",").contains("TAGWIRE_DEVICES"));
        assert!(complaint("silence_timeout", "-1").contains("TAGWIRE_SILENCE_TIMEOUT=\"-1\""));
        assert!(complaint("log", "loud").contains("debug"));
    }

    #[test]
    fn the_job_key_is_kept_and_never_shown() {
        let key = JobKey(*b"\0\x01secret-job-key");
        let options = Options::new().ignore_env().job_key(key);
        let config = options.config().unwrap();
        assert_eq!(config.job_key, Some(key));
        assert_eq!(config.settings.chosen(&JOB_KEY), None);
        assert!(!format!("{options:?}").contains("7365"));
        let complaint = complaint("job_key", "hunter2");
        assert!(complaint.contains("TAGWIRE_JOB_KEY") && !complaint.contains("hunter2"));
    }
}
