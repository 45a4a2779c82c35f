//! What each MPI must be told.

use super::mpi::Family;
use super::undo::Variables;

const PROVIDER_PATH: &str = "FI_PROVIDER_PATH";
/// What Open MPI passes to ranks on other hosts. Open MPI 4 refuses `-x` beside it.
pub const FORWARDED: &str = "OMPI_MCA_mca_base_env_list";
/// The same, as Open MPI 4 keeps it for `-x` lines in a file. It goes with `-x`, but not with the
/// list above.
const FORWARDED_BESIDE_X: &str = "OMPI_MCA_mca_base_env_list_internal";
pub const LIBFABRIC_NAMES: &str = "FI_PROVIDER_PATH;FI_PROVIDER";

/// How an MPI reaches tagwire, with the folders of the libraries.
pub enum Route {
    Provider(String),
    /// Open MPI's one-sided operations bypass a PML, so they take the provider if there is one.
    Pml {
        folder: String,
        provider: Option<String>,
    },
}

pub struct Setting {
    pub name: &'static str,
    pub value: String,
    pub list: Option<List>,
}

/// Says that a value goes ahead of those that the user has listed.
pub struct List {
    pub separator: char,
    /// What the list holds while its variable is not set.
    pub default: String,
}

fn set(name: &'static str, value: &str) -> Setting {
    Setting {
        name,
        value: value.into(),
        list: None,
    }
}

fn prepend(name: &'static str, value: &str, separator: char, default: &str) -> Setting {
    Setting {
        list: Some(List {
            separator,
            default: default.into(),
        }),
        ..set(name, value)
    }
}

/// Serves Open MPI and MPICH alike, at the price of sending everything through the provider.
pub fn for_any_mpi(provider: &str) -> Vec<Setting> {
    vec![
        prepend(PROVIDER_PATH, provider, ':', ""),
        prepend(FORWARDED, LIBFABRIC_NAMES, ';', ""),
        set("FI_PROVIDER", "tagwire"),
        set("OMPI_MCA_pml", "cm"),
        set("OMPI_MCA_mtl", "ofi"),
        set("OMPI_MCA_btl", "self,ofi"),
        set("OMPI_MCA_mtl_ofi_provider_include", "tagwire"),
        set("OMPI_MCA_btl_ofi_provider_include", "tagwire"),
        set("OMPI_MCA_opal_common_ofi_provider_include", "tagwire"),
        set("MPIR_CVAR_CH4_NETMOD", "ofi"),
        set("MPIR_CVAR_NOLOCAL", "1"),
    ]
}

/// How much of an MPI's traffic tagwire takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// What the MPI does not do faster itself, on a host that has only sockets to the others.
    Sockets,
    /// The same, on a host with a card.
    Card,
    Everywhere,
}

pub fn for_mpi(family: Family, route: &Route, reach: Reach, user: &Variables) -> Vec<Setting> {
    let everywhere = reach == Reach::Everywhere;
    let provider = match route {
        Route::Provider(folder) => Some(folder),
        Route::Pml { provider, .. } => provider.as_ref(),
    };
    let mut settings = Vec::new();
    if let Some(folder) = provider {
        settings.push(prepend(PROVIDER_PATH, folder, ':', ""));
        settings.push(set("FI_PROVIDER", "tagwire"));
    }
    match family {
        Family::OpenMpi { major, .. } => {
            settings.extend(open_mpi_messages(route, major, user));
            if provider.is_some() {
                settings.extend(open_mpi_windows(major, reach));
                settings.push(open_mpi_forwarding(major, user));
            }
        }
        Family::Mpich => {
            settings.push(set("MPIR_CVAR_CH4_NETMOD", "ofi"));
            settings.extend(everywhere.then(|| set("MPIR_CVAR_NOLOCAL", "1")));
        }
        Family::Intel => {
            let fabrics = if everywhere { "ofi" } else { "shm:ofi" };
            settings.push(set("I_MPI_FABRICS", fabrics));
        }
    }
    settings
}

fn open_mpi_messages(route: &Route, major: u32, user: &Variables) -> Vec<Setting> {
    match route {
        Route::Pml { folder, .. } => {
            let short_name = "OMPI_MCA_mca_base_component_path";
            let own = user
                .get(short_name)
                .map_or("SYSTEM_DEFAULT:USER_DEFAULT", String::as_str);
            // Open MPI 5's launcher would make the short name PMIx's search path as well.
            let path = match major {
                ..5 => short_name,
                _ => "OMPI_MCA_opal_mca_base_component_path",
            };
            vec![
                prepend(path, folder, ':', own),
                set("OMPI_MCA_pml", "tagwire"),
            ]
        }
        Route::Provider(_) => {
            let mut settings = vec![set("OMPI_MCA_pml", "cm"), set("OMPI_MCA_mtl", "ofi")];
            let chooser = set("OMPI_MCA_mtl_ofi_provider_include", "tagwire");
            settings.extend((major < 5).then_some(chooser));
            settings
        }
    }
}

fn open_mpi_windows(major: u32, reach: Reach) -> Vec<Setting> {
    let chooser = match major {
        ..5 => "OMPI_MCA_btl_ofi_provider_include",
        _ => "OMPI_MCA_opal_common_ofi_provider_include",
    };
    // Naming those to leave out also suits an Open MPI that was built without libfabric.
    let btls = match reach {
        Reach::Everywhere => "self,ofi",
        // Open MPI 5 gives libfabric the windows within a host too, at twice the cost of its own
        // shared memory. Only a card repays that.
        Reach::Sockets if major >= 5 => "^ofi,uct",
        _ => "^openib,uct",
    };
    let mut settings = vec![
        set(chooser, "tagwire"),
        set("OMPI_MCA_btl", btls),
        set("OMPI_MCA_osc", "^ucx"),
    ];
    // Open MPI 4 would hand its libfabric layer accumulates such as MPI_MAX, on which that aborts.
    settings.extend((major < 5).then(|| set("OMPI_MCA_osc_rdma_acc_use_amo", "0")));
    settings
}

/// Passes libfabric's variables to other hosts. Open MPI passes its own unasked.
fn open_mpi_forwarding(major: u32, user: &Variables) -> Setting {
    match major {
        _ if user.contains_key(FORWARDED) => prepend(FORWARDED, LIBFABRIC_NAMES, ';', ""),
        ..5 => prepend(FORWARDED_BESIDE_X, LIBFABRIC_NAMES, ';', ""),
        _ => prepend(
            "PMIX_MCA_pmdl_ompi_include_envars",
            "FI_PROVIDER*",
            ',',
            "OMPI_*,OPAL_*",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_mpi_5_keeps_its_windows_unless_there_is_a_card() {
        let btls = |major, reach| {
            let mut settings = open_mpi_windows(major, reach).into_iter();
            settings.find(|it| it.name == "OMPI_MCA_btl").unwrap().value
        };
        assert_eq!(btls(5, Reach::Sockets), "^ofi,uct");
        assert_eq!(btls(5, Reach::Card), "^openib,uct");
        assert_eq!(btls(5, Reach::Everywhere), "self,ofi");
        assert_eq!(btls(4, Reach::Sockets), "^openib,uct");
    }
}
