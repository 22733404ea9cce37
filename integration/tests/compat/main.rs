//! Today's agent and library beside those of the first release, which `scripts/test-compat` builds.
//!
//! That script picks tests by name: `device_` ones need a GPU, and `torch_` ones need PyTorch.

/// Makes a test of each claim for each transport, named `claim::transport`.
macro_rules! over_each_transport {
    ($($claim:ident),+ $(,)?) => { $(over_each_transport!(@over $claim [auto, tcp, quic]);)+ };
    (@over $claim:ident [$($transport:ident),+]) => {
        mod $claim {
            $(
                #[test]
                #[ignore = "needs the old release: run scripts/test-compat"]
                fn $transport() { super::$claim(stringify!($transport)) }
            )+
        }
    };
}

mod commands;
mod configuration;
mod examples;
mod flows;
mod mixes;
mod release;
mod requests;
mod upgrade;
