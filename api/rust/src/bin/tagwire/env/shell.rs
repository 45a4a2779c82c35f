//! The languages that settings are printed in.

use super::choices::Setting;
use super::undo::Changes;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Shell {
    /// For sh, bash, ksh and zsh: eval "$(tagwire env)"
    #[value(aliases = ["bash", "ksh", "zsh"])]
    Sh,
    /// For csh and tcsh: eval "`tagwire env --shell csh`"
    #[value(alias = "tcsh")]
    Csh,
    /// A file for Environment Modules or Lmod
    Modulefile,
}

impl Shell {
    pub fn script(self, changes: &Changes) -> String {
        let quoted = |value: &str| format!("'{}'", value.replace('\'', r"'\''"));
        let line = |(name, value): &(String, Option<String>)| match (self, value) {
            // csh joins the lines before it reads them, and expands `!` even within quotes.
            (Self::Csh, Some(value)) => {
                format!("setenv {name} {};\n", quoted(value).replace('!', r"\!"))
            }
            (Self::Csh, None) => format!("unsetenv {name};\n"),
            (_, Some(value)) => format!("export {name}={}\n", quoted(value)),
            (_, None) => format!("unset {name}\n"),
        };
        changes.iter().map(line).collect()
    }
}

pub fn modulefile(settings: &[Setting]) -> String {
    let mut text = String::from("#%Module1.0\nmodule-whatis \"Runs MPI on tagwire\"\n");
    for Setting { name, value, list } in settings {
        text += &match list {
            None => format!("setenv {name} {}\n", tcl(value)),
            Some(list) => {
                let separator = tcl(&list.separator.to_string());
                let line =
                    |value: &String| format!("prepend-path -d {separator} {name} {}\n", tcl(value));
                let values = [&list.default, value].into_iter();
                values.filter(|value| !value.is_empty()).map(line).collect()
            }
        };
    }
    text
}

fn tcl(value: &str) -> String {
    let escape = |c| "\\\"$[]".contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}
