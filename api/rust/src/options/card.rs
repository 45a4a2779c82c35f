//! Choosing a card by its name, for interfaces that do.

use tagwire_core::Result;

use super::Options;

impl Options {
    /// Whether the `verbs` device is listed, and has an active port.
    #[doc(hidden)]
    pub fn has_rdma_port(&self) -> bool {
        #[cfg(target_os = "linux")]
        if let Ok(settings) = self.settings() {
            use tagwire_os_linux::rdma::{self, Wanted};

            let mut listed = settings.list(&super::devices::DEVICES);
            return listed.any(|it| it.eq_ignore_ascii_case("verbs"))
                && rdma::choose(&settings, Wanted::AnyCard).is_ok();
        }
        false
    }

    /// Chooses a card, or a card and port, such as `mlx5_0:1` or `hfi1_0`, for whichever device
    /// drives it. It is an error if this host has no such active port.
    #[cfg(target_os = "linux")]
    #[doc(hidden)]
    pub fn card(self, name: &str) -> Result<Self> {
        use tagwire_os_linux::rdma::{self, Wanted};

        let (name, settings) = (name.trim(), self.settings()?);
        let options = self.set("RDMA_PORT", name);
        let unit = name.trim_end_matches(":1").strip_prefix("hfi1_");
        let is_fitted = |unit: &u32| crate::raw::hfi1_units().iter().any(|it| it.number == *unit);
        if let Some(unit) = unit.and_then(|unit| unit.parse().ok()).filter(is_fitted) {
            return Ok(options.set("HFI1_UNIT", unit).set("HFI1_RAILS", "off"));
        }
        rdma::choose(&options.settings()?, Wanted::AnyCard)?;
        let others = settings
            .list(&super::devices::DEVICES)
            .filter(|it| !it.eq_ignore_ascii_case("hfi1"));
        Ok(options.devices(&others.collect::<Vec<_>>().join(",")))
    }

    /// Chooses a port, which is looked for when an endpoint opens.
    #[cfg(not(target_os = "linux"))]
    #[doc(hidden)]
    pub fn card(self, name: &str) -> Result<Self> {
        Ok(self.set("RDMA_PORT", name))
    }
}
