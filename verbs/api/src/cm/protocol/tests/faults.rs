//! Whole conversations between two small applications, with their messages lost, repeated and delayed.

use super::*;

const SOON: Duration = Duration::from_millis(1);
const LATE: Duration = Duration::from_secs(3);
/// Longer than a request lives without an MRA.
const SLOW: Duration = Duration::from_secs(40);
const FAULTS: [Fate; 5] =
    [Fate::Lose, Fate::Repeat(Duration::ZERO), Fate::Repeat(LATE), Fate::Delay(SOON), Fate::Delay(LATE)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Accept,
    Refuse,
    Establish,
    Disconnect,
}

/// On a notice of this name, this side waits so long and then acts.
type Rule = (usize, &'static str, Duration, Action);

#[derive(Debug)]
struct Story {
    space: PortSpace,
    rules: Vec<Rule>,
    /// The names of the notices that each side must get.
    outcome: [&'static str; 2],
}

fn stories() -> Vec<Story> {
    use Action::*;
    let accept = |delay| (SERVER, "Requested", delay, Accept);
    let refuse = (SERVER, "Requested", SOON, Refuse);
    let establish = |delay| (CLIENT, "Replied", delay, Establish);
    let [client_leaves, server_leaves] =
        [(CLIENT, "Replied", 2 * SLOW, Disconnect), (SERVER, "Requested", 2 * SLOW + SOON, Disconnect)];
    let whole = ["Replied Disconnected Drained", "Requested Established Disconnected Drained"];
    let story = |space, rules: &[Rule], outcome| Story { space, rules: rules.to_vec(), outcome };
    vec![
        story(PortSpace::Tcp, &[accept(SOON), establish(SOON), client_leaves], whole),
        story(PortSpace::Tcp, &[accept(SOON), establish(SOON), server_leaves], whole),
        story(PortSpace::Tcp, &[accept(SOON), establish(SOON), client_leaves, server_leaves], whole),
        story(
            PortSpace::Tcp,
            &[accept(SOON), establish(SOON), (CLIENT, "Replied", 2 * SOON, Disconnect)],
            whole,
        ),
        story(PortSpace::Tcp, &[accept(SLOW), establish(SOON), client_leaves], whole),
        story(PortSpace::Tcp, &[accept(SOON), establish(SLOW), client_leaves], whole),
        story(PortSpace::Tcp, &[refuse], ["Rejected", "Requested"]),
        story(
            PortSpace::Tcp,
            &[accept(SOON), (CLIENT, "Replied", SOON, Refuse)],
            ["Replied", "Requested Rejected"],
        ),
        story(PortSpace::Udp, &[accept(SOON)], ["Found", "Requested"]),
        story(PortSpace::Udp, &[refuse], ["NotFound", "Requested"]),
    ]
}

fn name(notice: &Notice) -> String {
    format!("{notice:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

/// Plays `story` to its end, checks the outcome, and returns how many messages it took.
fn play(story: &Story, fates: Vec<Fate>) -> usize {
    let context = format!("{story:?} with {fates:?}");
    let mut link = Link::new();
    link.fates = Box::new(fates.into_iter());
    let mut ids = [Some(link.connect(story.space, offer(10))), None];
    let mut seen = [Vec::new(), Vec::new()];
    let mut planned: Vec<(Instant, usize, Action)> = Vec::new();
    for step in 0.. {
        assert!(step < 1000, "no end to {context}");
        if !link.advance(planned.iter().map(|it| it.0).min()) {
            break;
        }
        for (_, side, action) in planned.extract_if(.., |it| it.0 <= link.now) {
            let (manager, id) = (&mut link.sides[side], ids[side].unwrap());
            let done = match action {
                Action::Accept => manager.accept(link.now, id, offer(20)),
                Action::Refuse => manager.reject(id, b"no"),
                Action::Establish => manager.establish(id),
                Action::Disconnect => manager.disconnect(link.now, id),
            };
            assert_eq!(done, Ok(()), "{action:?} in {context}");
        }
        link.deliver();
        for side in [CLIENT, SERVER] {
            for (id, notice) in link.notices[side].drain(..) {
                assert_eq!(*ids[side].get_or_insert(id), id, "a second connection in {context}");
                if let (CLIENT, Notice::Rejected { private_data, .. }) = (side, &notice) {
                    assert!(private_data.starts_with(b"no"), "{notice:?} in {context}");
                }
                let rules = story.rules.iter().filter(|rule| (rule.0, rule.1) == (side, &name(&notice)));
                planned.extend(rules.map(|&(_, _, delay, action)| (link.now + delay, side, action)));
                seen[side].push(name(&notice));
            }
        }
    }
    assert_eq!(seen.map(|names| names.join(" ")), story.outcome, "{context}");
    for side in [CLIENT, SERVER] {
        link.sides[side].release(link.now, ids[side].unwrap());
    }
    link.assert_nothing_is_left();
    link.messages
}

#[test]
fn sides_agree_whichever_message_is_lost_repeated_or_delayed() {
    for story in stories() {
        for victim in 0..play(&story, Vec::new()) {
            for fault in FAULTS {
                play(&story, [vec![Fate::Deliver; victim], vec![fault]].concat());
            }
        }
    }
}

#[test]
fn sides_agree_under_several_faults_at_once() {
    let mut random = fastrand::Rng::with_seed(4);
    for story in stories() {
        for _ in 0..300 {
            let mut fates = vec![Fate::Deliver; 10];
            for _ in 0..4 {
                fates[random.usize(..10)] = random.choice(FAULTS).unwrap();
            }
            play(&story, fates);
        }
    }
}

#[test]
fn server_learns_of_a_client_that_gave_up_even_if_its_rej_is_lost() {
    for fate in [Fate::Deliver, Fate::Lose] {
        let mut link = Link::new();
        link.fates = Box::new([Fate::Deliver, fate].into_iter());
        let client = link.connect(PortSpace::Tcp, offer(10));
        link.deliver();
        let (server, _) = link.last_notice(SERVER);
        link.sides[CLIENT].release(link.now, client);
        link.deliver();
        let accepted = link.sides[SERVER].accept(link.now, server, offer(20));
        assert_eq!(accepted.is_ok(), matches!(fate, Fate::Lose));
        link.run_until_idle();
        assert!(matches!(link.notices[SERVER][..], [(_, Notice::Rejected { .. })]));
    }
}

#[test]
fn a_server_that_asks_for_time_again_and_again_gets_it_once() {
    let mut link = Link::new();
    let (start, client) = (link.now, link.connect(PortSpace::Tcp, offer(10)));
    link.run_until_idle();
    assert_eq!(link.notices[CLIENT], [(client, Notice::TimedOut)]);
    assert!((SLOW..3 * SLOW).contains(&(link.now - start)));
}
