//! `kvferry certs`: makes the folder that `kvferry agent --identity` reads.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::identity::{self, Identity, Request};

/// Make a new cluster identity, or a certificate for one more node
#[derive(Debug, clap::Args)]
pub struct CertsArgs {
    /// Folder to write to; nothing in it is overwritten
    #[arg(value_name = "DIR")]
    pub dir: PathBuf,

    /// Issue from this existing cluster's ca.crt and ca.key, instead of making a new cluster
    #[arg(long, value_name = "CLUSTER_DIR")]
    pub authority: Option<PathBuf>,

    /// Name in the node's certificate, for people to read
    #[arg(long, default_value_t = Request::default().name)]
    pub name: String,

    /// Lifetime of the node's certificate, such as 90d [default: 10y]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub valid_for: Option<Duration>,
}

/// Writes the identity, and says what to do with it.
pub fn run(args: CertsArgs) -> Result<()> {
    let request = Request {
        name: args.name,
        valid_for: args.valid_for.unwrap_or(Request::default().valid_for),
    };
    let (made, advice) = match &args.authority {
        Some(authority) => {
            identity::issue(authority, &args.dir, &request)?;
            (
                "a node's identity",
                "Copy the folder to its node, and give it to `kvferry agent --identity`.",
            )
        }
        None => {
            identity::create_with(&args.dir, &request)?;
            (
                "a new cluster's identity",
                "Copy the folder to every node, and give it to `kvferry agent --identity`.\n\
                 Agents do not need ca.key, which admits new nodes: you can leave it out of the copies.",
            )
        }
    };
    let identity = Identity::load(&args.dir)?;
    let (dir, subject) = (args.dir.display(), identity.subject());
    let until = humantime::format_rfc3339_seconds(identity.not_after());
    writeln!(io::stdout(), "Wrote {made} to {dir} ({subject}, valid until {until}).\n{advice}")?;
    Ok(())
}
