//! Every count and span by which inline mode decides who runs a worker, and when.

use crate::time::Nanos;

/// With this many requests ahead of a post, an ACK is on its way and will cause a step. Leaving the
/// post for that step lets one system call carry many frames. A conversation, in which one ACK covers
/// eight messages, stays below it.
pub(super) const CORK_REQUESTS: u32 = 12;
/// After this many posts without a poll, one request ahead is enough. ACKs could otherwise keep up
/// with the posts, and each frame would get a system call and an ACK of its own. Posts that follow
/// those to a deep queue are a burst from the first.
pub(super) const BURST_POSTS: u8 = 4;
/// A lane has no system call to save, so on one every so many posts uncork the others. The peer can then take those
/// while more are posted.
pub(super) const LANE_CORK_POSTS: u32 = 16;
/// The most steps that one post runs, to get a long message going.
pub(super) const STEPS_PER_POST: usize = 4;
/// A program whose posts complete at once may never poll in vain, so a post takes a step this often.
pub(super) const POSTING_STEP: Nanos = Nanos::micros(20);
/// These take so little time that the clock need not be read again.
pub(super) const FEW_FRAMES: u32 = 4;

/// A thread leaves a worker to another that has polled it this lately, and checks again this often.
pub(super) const ATTENDANCE: Nanos = Nanos::micros(20);

/// A poller that has waited this long for another thread or process offers its core, which that one may need.
pub(super) const WAITING: Nanos = Nanos::micros(5);
/// Polls that find a worker taken are one wait if no more than this lies between them.
pub(super) const WAIT_GAP: Nanos = Nanos::micros(200);

/// The longest that anything waits when the application leaves without a word.
pub(super) const NAP: Nanos = Nanos::millis(1);
/// The same after it has polled through some naps. Each look takes its core for some microseconds, which
/// at one a millisecond would be the 99th percentile of its latency.
pub(super) const LONG_NAP: Nanos = Nanos::millis(4);
pub(super) const LONG_NAPS_AFTER: Nanos = Nanos::millis(16);
/// The nap once posts are being corked. It too gives way to the long one while the application keeps sending them.
pub(super) const CORK_NAP: Nanos = Nanos::micros(250);
/// A doze that ends sooner has only kept something waiting.
pub(super) const USEFUL_DOZE: Nanos = Nanos::millis(5);
/// An application whose last step is older than this is not polling.
pub(super) const POLL_GAP: Nanos = Nanos::micros(500);
/// The sleep while a link is full, which nothing announces the end of.
pub(super) const RETRY: Nanos = Nanos::micros(100);
/// One whose last call is older than this is away.
pub(super) const AWAY: Nanos = Nanos::millis(2);
/// Frames that make traffic worth spinning for, and the silence that ends it.
pub(super) const SPIN_AFTER_FRAMES: u32 = 64;
pub(super) const SPIN_SILENCE: Nanos = Nanos::micros(500);
/// After this much silence a spinning thread offers its core, which whoever it waits for may need.
pub(super) const SPIN_YIELD: Nanos = Nanos::micros(20);
/// How long it tries a full link before it sleeps.
pub(super) const FULL_LINK_SPIN: Nanos = Nanos::micros(10);
/// How often a spinning thread checks that it has the core to itself, and how long it gives way if not.
pub(super) const SHARE_CHECK: Nanos = Nanos::millis(10);
pub(super) const GIVE_WAY: Nanos = Nanos::millis(100);
/// Wake-ups before it tries dozing: at first, and after that has proved wrong.
pub(super) const PATIENCE: std::ops::RangeInclusive<u32> = 32..=8192;
