//! `tagwire manual`: writes the man pages and shell completions, for `make install`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap_complete::Shell;
use tagwire::Result;
use tagwire_os_posix::errno::OrExplain;

/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "tagwire"),
    (Shell::Zsh, "zsh/site-functions", "_tagwire"),
    (Shell::Fish, "fish/vendor_completions.d", "tagwire.fish"),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write them under, such as /usr/local/share
    #[arg(value_name = "FOLDER")]
    share: PathBuf,
}

pub fn main(arguments: &Arguments, command: clap::Command) -> Result<ExitCode> {
    let (share, mut command) = (&arguments.share, command.disable_help_subcommand(true));
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let mut write = || {
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        COMPLETIONS
            .into_iter()
            .try_for_each(|(shell, place, name)| {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, "tagwire", &mut script);
                fs::write(folder(place)?.join(name), script)
            })
    };
    write().or_explain(format_args!("write the manual under {share:?}"))?;
    Ok(ExitCode::SUCCESS)
}
