//! The agents that this one pulls from: dialling them, and the notices that wait for them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Remedy, Result};
use kvferry_core::wire::PoolId;
use kvferry_core::wire::leg::Payload;

use super::context::{Context, Link};
use super::peer::ToSource;
use super::{Action, LinkId, limits};
use crate::policy::DialPolicy;

#[derive(Debug)]
pub(super) struct Routes {
    own: SocketAddr,
    policy: DialPolicy,
    routes: BTreeMap<SocketAddr, Route>,
    last_notice: u64,
    notices: usize,
}

#[derive(Debug)]
struct Route {
    link: Option<LinkId>,
    /// When the link was last needed, or else when it was lost.
    since: Instant,
    notices: BTreeMap<u64, Notice>,
}

#[derive(Debug)]
struct Notice {
    pool: PoolId,
    payload: Payload,
    made: Instant,
}

impl Notice {
    fn message(&self, id: u64) -> ToSource {
        ToSource::Notify { id, pool: self.pool, notice: self.payload.clone() }
    }
}

impl Routes {
    pub fn new(own: SocketAddr, policy: DialPolicy) -> Self {
        Self { own, policy, routes: BTreeMap::new(), last_notice: 0, notices: 0 }
    }

    pub fn notices(&self) -> usize {
        self.notices
    }

    /// How many of the agent's links it has dialled itself.
    pub fn links(&self) -> usize {
        self.routes.values().filter(|route| route.link.is_some()).count()
    }

    /// Whether notices are on their way to a peer that is there.
    pub fn is_delivering(&self, cx: &Context) -> bool {
        let is_up = |route: &Route| route.link.is_some_and(|link| cx.is_up(link));
        self.routes.values().any(|route| !route.notices.is_empty() && is_up(route))
    }

    /// The link to `agent`, which is dialled if need be.
    pub fn link(&mut self, agent: SocketAddr, cx: &mut Context) -> Result<LinkId> {
        if agent == self.own {
            return Ok(LinkId::LOCAL);
        }
        let route = self.route(agent, cx.now)?;
        let link = route.connect(agent, limits::DIALS, cx).ok_or_else(|| {
            let why = format!("{} other agents are being dialled already; retry", limits::DIALS);
            ErrorKind::Limit.because(why)
        })?;
        route.since = cx.now;
        Ok(link)
    }

    fn route(&mut self, agent: SocketAddr, now: Instant) -> Result<&mut Route> {
        if !self.routes.contains_key(&agent) {
            self.policy.check(agent).map_err(|why| {
                ErrorKind::PeerRefused.because(format!("the ticket's agent is not dialled: {why}"))
            })?;
            if self.routes.len() >= limits::PEERS && !self.evict() {
                let why = format!("this agent has reached its limit of {} peers", limits::PEERS);
                return Err(ErrorKind::Limit.because(why));
            }
        }
        let new = || Route { link: None, since: now, notices: BTreeMap::new() };
        Ok(self.routes.entry(agent).or_insert_with(new))
    }

    /// Forgets an absent peer and its notices, whose offers then end with their leases.
    fn evict(&mut self) -> bool {
        let absent = self.routes.extract_if(.., |_, route| route.link.is_none()).next();
        absent.map(|(_, route)| self.notices -= route.notices.len()).is_some()
    }

    pub fn notify(&mut self, agent: SocketAddr, pool: PoolId, payload: Payload, cx: &mut Context) {
        self.last_notice += 1;
        let (id, notice) = (self.last_notice, Notice { pool, payload, made: cx.now });
        if agent == self.own {
            return cx.tell_source(LinkId::LOCAL, notice.message(id));
        }
        let (room, known) = (self.notices < limits::NOTICES, self.routes.contains_key(&agent));
        let route = match self.route(agent, cx.now) {
            Ok(route) if room && route.notices.len() < limits::NOTICES_PER_PEER => route,
            Ok(_) => return cx.failed(None, &ErrorKind::Limit.because("too many notices")),
            Err(error) => return cx.failed(None, &error),
        };
        if !known {
            route.connect(agent, limits::DIALS / 2, cx);
        }
        if let Some(link) = route.link {
            route.since = cx.now;
            cx.tell_source(link, notice.message(id));
        }
        route.notices.insert(id, notice);
        self.notices += 1;
    }

    pub fn noted(&mut self, link: LinkId, id: u64, cx: &Context) {
        let route = cx.links.get(&link).and_then(|link| self.routes.get_mut(&link.address));
        self.notices -= usize::from(route.is_some_and(|route| route.notices.remove(&id).is_some()));
    }

    pub fn link_down(&mut self, link: LinkId, agent: SocketAddr, error: &Error, now: Instant) {
        let Some(route) = self.routes.get_mut(&agent).filter(|route| route.link == Some(link))
        else {
            return;
        };
        (route.link, route.since) = (None, now);
        if error.remedy() == Remedy::FixRequest || route.notices.is_empty() {
            self.notices -= route.notices.len();
            self.routes.remove(&agent);
        }
    }

    pub fn tick(&mut self, in_use: impl Fn(LinkId) -> bool, cx: &mut Context) {
        for (&agent, route) in &mut self.routes {
            while let Some(oldest) = route.notices.first_entry()
                && cx.now >= oldest.get().made + limits::NOTICE_LIFE
            {
                oldest.remove();
                self.notices -= 1;
            }
            match route.link {
                Some(link) if in_use(link) => route.since = cx.now,
                Some(link) if cx.now >= route.since + limits::LINK_IDLE => {
                    cx.doomed.push_back((link, ErrorKind::Closed.because("the link was idle")));
                }
                None if !route.notices.is_empty()
                    && cx.now >= route.since + limits::NOTICE_RETRY =>
                {
                    route.connect(agent, limits::DIALS / 2, cx);
                }
                _ => {}
            }
        }
        self.routes.retain(|_, route| route.link.is_some() || !route.notices.is_empty());
    }
}

impl Route {
    /// `None` if there is no link, and `most` dials are in progress.
    fn connect(&mut self, agent: SocketAddr, most: usize, cx: &mut Context) -> Option<LinkId> {
        if self.link.is_none() && cx.links.values().filter(|link| !link.up).count() < most {
            let link = cx.last_link.fresh();
            (self.link, self.since) = (Some(link), cx.now);
            cx.links.insert(link, Link::new(agent, false));
            cx.act(Action::Dial(link, agent));
            for (&id, notice) in &self.notices {
                cx.tell_source(link, notice.message(id));
            }
        }
        self.link
    }
}
