//! The agents that this one pulls from: dialling them, and the notices that wait for them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Remedy, Result, Transport};
use kvferry_core::wire::PoolId;
use kvferry_core::wire::leg::Payload;

use crate::policy::DialPolicy;
use crate::protocol::context::Context;
use crate::protocol::link::{Link, Outage};
use crate::protocol::negotiation::StepDown;
use crate::protocol::peer::ToSource;
use crate::protocol::{Action, LinkId, limits};

#[derive(Debug)]
pub(crate) struct Routes {
    own: SocketAddr,
    policy: DialPolicy,
    routes: BTreeMap<SocketAddr, Route>,
    /// Links that get no new legs, and when each was last in use.
    retired: BTreeMap<LinkId, Instant>,
    last_notice: u64,
    notices: usize,
}

#[derive(Debug)]
struct Route {
    link: Option<LinkId>,
    /// When the link was last needed, or else when it was lost.
    since: Instant,
    notices: BTreeMap<u64, Notice>,
    /// Set for a while after writes over `rdma` have failed, in which links are dialled without it.
    without_rdma: Option<Outage>,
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
        Self {
            own,
            policy,
            routes: BTreeMap::new(),
            retired: BTreeMap::new(),
            last_notice: 0,
            notices: 0,
        }
    }

    pub fn notices(&self) -> usize {
        self.notices
    }

    /// Whether notices are on their way to a peer that is there, or that a dial may yet reach.
    pub fn is_delivering(&self, cx: &Context) -> bool {
        let is_up = |route: &Route| route.link.is_some_and(|link| cx.is_up(link));
        let is_new = |notice: &Notice| cx.now < notice.made + limits::LAST_CONNECT_WAIT;
        self.routes.values().any(|route| {
            route.notices.values().next_back().is_some_and(|last| is_up(route) || is_new(last))
        })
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
        let new = || Route { link: None, since: now, notices: BTreeMap::new(), without_rdma: None };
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

    /// Has the peer dialled without `rdma` for a while, if this link has failed over it and the two
    /// agents have another transport. Says whether it did.
    pub fn avoid_rdma(&mut self, id: LinkId, error: &Error, cx: &mut Context) -> bool {
        let link = &cx.links[&id];
        let route = self.routes.get_mut(&link.address).filter(|route| route.link == Some(id));
        let Some(route) = route.filter(|_| link.should_leave_rdma(error)) else { return false };
        let step = StepDown { from: Transport::Rdma, why: error.to_string() };
        cx.stepped_down(link.address, &step);
        route.without_rdma = Some(Outage { step, retry: cx.now + limits::STEP_UP });
        true
    }

    pub fn link_down(&mut self, link: LinkId, agent: SocketAddr, error: &Error, now: Instant) {
        self.retired.remove(&link);
        let Some(route) = self.routes.get_mut(&agent).filter(|route| route.link == Some(link))
        else {
            return;
        };
        (route.link, route.since) = (None, now);
        if error.remedy() == Remedy::FixRequest || route.is_spent() {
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
            // The next leg dials a link that proposes `rdma` again. Those on the old one finish there.
            if route.without_rdma.take_if(|outage| cx.now >= outage.retry).is_some() {
                self.retired.extend(route.link.take().map(|link| (link, cx.now)));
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
        self.routes.retain(|_, route| !route.is_spent());
        for (&link, used) in &mut self.retired {
            if in_use(link) {
                *used = cx.now;
            } else if cx.now >= *used + 2 * limits::LOAN_IDLE {
                // By now its loans have come back, so that none is quarantined.
                cx.doomed.push_back((link, ErrorKind::Closed.because("the link was replaced")));
            }
        }
    }
}

impl Route {
    /// Whether nothing would be lost by forgetting it.
    fn is_spent(&self) -> bool {
        self.link.is_none() && self.notices.is_empty() && self.without_rdma.is_none()
    }

    /// `None` if there is no link, and `most` dials are in progress.
    fn connect(&mut self, agent: SocketAddr, most: usize, cx: &mut Context) -> Option<LinkId> {
        if self.link.is_none() && cx.links.values().filter(|link| !link.up).count() < most {
            let link = cx.last_link.fresh();
            (self.link, self.since) = (Some(link), cx.now);
            let (mut transports, without_rdma) = (cx.transports.clone(), self.without_rdma.clone());
            transports.retain(|&it| it != Transport::Rdma || without_rdma.is_none());
            cx.links.insert(link, Link { without_rdma, ..Link::dialled(agent, transports) });
            cx.meet(link);
            cx.act(Action::Dial(link, agent));
            for (&id, notice) in &self.notices {
                cx.tell_source(link, notice.message(id));
            }
        }
        self.link
    }
}
