//! `kvferry certs`: makes the folder that `kvferry agent --identity` reads.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::identity::{self, Identity, Request};

/// Make the certificates with which agents authenticate each other
///
/// By default this makes a new cluster: a certificate authority (ca.crt and ca.key), and a
/// node's certificate and key (tls.crt and tls.key). Copy the folder to every node, and
/// pass it to `kvferry agent --identity`. Agents do not need ca.key.
///
/// To give a node a certificate of its own, or to renew one, add --authority.
#[derive(Debug, clap::Args)]
#[command(verbatim_doc_comment)]
pub struct CertsArgs {
    /// Folder to write the files to; existing files are never overwritten
    #[arg(value_name = "DIR")]
    pub dir: PathBuf,

    /// Sign the certificate with the ca.crt and ca.key in this folder, instead of making a new cluster
    #[arg(long, value_name = "CLUSTER_DIR")]
    pub authority: Option<PathBuf>,

    /// Name to put in the node's certificate; it is only a label, and need not be the host's name
    #[arg(long, default_value_t = Request::default().name)]
    pub name: String,

    /// How long the node's certificate is valid, such as 90d [default: 10y]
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
