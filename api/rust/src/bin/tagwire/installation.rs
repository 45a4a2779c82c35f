//! Where the rest of this installation is.

use std::env;
use std::path::PathBuf;

use tagwire::Result;
use tagwire_os_posix::errno::OrExplain;

/// The folder that `make install` had as `LIBDIR`. Unless that is `../lib`, it leaves a link to it.
pub fn libraries() -> Result<PathBuf> {
    let command = env::current_exe().or_explain("find this command")?;
    let linked = command
        .with_file_name("../share/tagwire/lib")
        .canonicalize();
    Ok(linked.unwrap_or_else(|_| command.with_file_name("../lib")))
}
