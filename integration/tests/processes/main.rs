//! Claims about real agents and workers. One binary holds them all, since each costs a link.

/// Makes a test of each claim for each route, named `claim::route`.
macro_rules! over {
    ($routes:tt: $($claim:ident),+ $(,)?) => { $(over!(@one $claim $routes);)+ };
    (@one $claim:ident [$($(#[$attribute:meta])* $route:ident),+]) => {
        mod $claim {
            $(#[test] $(#[$attribute])* fn $route() { super::$claim(stringify!($route)) })+
        }
    };
}

mod addresses;
mod bad_input;
mod bad_peers;
mod channels;
mod conformance;
mod deaths;
mod fairness;
mod fixture;
mod freezes;
mod gpu;
mod http;
mod identity;
mod libfabric;
mod limits;
mod logs;
mod networking;
mod operating;
mod overload;
mod pauses;
mod rails;
mod recovery;
mod shortages;
mod showing_cards;
mod slow_links;
mod strangers;
