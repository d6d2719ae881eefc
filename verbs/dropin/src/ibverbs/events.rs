//! Taking and acknowledging completion events and asynchronous events.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use xroce::{AsyncEvent, Event, Source};

use super::completion::Channel;
use super::context::Context;
use super::cq::Cq;
use super::qp::Qp;
use super::shared_receive::Srq;
use crate::abi::sys::*;
use crate::abi::{Argument, Attempt, Errno, Pointee, Waitable, system};

type Element = ibv_async_event__bindgen_ty_1;

impl Pointee for ibv_async_event {
    type C = Self;

    /// An event of a port or a device needs no acknowledging.
    unsafe fn is_systems(event: *mut Self) -> bool {
        // SAFETY: these types have an object, which stays until the event is acknowledged.
        unsafe {
            let has_object = matches!(
                (*event).event_type,
                IBV_EVENT_CQ_ERR..=IBV_EVENT_PATH_MIG_ERR
                    | IBV_EVENT_SRQ_ERR..=IBV_EVENT_QP_LAST_WQE_REACHED
                    | IBV_EVENT_WQ_FATAL
            );
            has_object && system::owns((*event).element.qp)
        }
    }
}

/// None if the event's object has just been destroyed.
fn deliver(context: &Context, event: AsyncEvent) -> Option<ibv_async_event> {
    let element = match event.source {
        Source::QueuePair(tag) => Element { qp: context.objects.deliver(tag)? },
        Source::CompletionQueue(tag) => Element { cq: context.objects.deliver(tag)? },
        Source::SharedReceiveQueue(tag) => Element { srq: context.objects.deliver(tag)? },
        _ => Element { port_num: 1 },
    };
    let kind = if event.event == Event::EventOverrun { Event::CompletionOverrun } else { event.event };
    Some(ibv_async_event { element, event_type: kind as ibv_event_type })
}

export_blocking! {
    "IBVERBS_1.1":

    fn ibv_get_async_event(context: Waitable<Context>, target: &mut ibv_async_event) {
        let mut waiting = std::iter::from_fn(|| context.device.next_event(Some(Duration::ZERO)));
        let next = waiting.find_map(|event| match (event.event, event.source) {
            // The verbs have no event for that.
            (Event::EventOverrun, Source::Device) => Some(Err(Errno(libc::EOVERFLOW))),
            _ => deliver(&context, event).map(Ok),
        });
        let Some(event) = next else {
            return Ok(Attempt::WaitOn(context.device.event_descriptor().as_raw_fd()));
        };
        *target = event?;
        Ok(Attempt::Done)
    }
}

export_blocking! {
    "IBVERBS_1.1":

    fn ibv_get_cq_event(channel: Waitable<Channel>, cq: &mut *mut ibv_cq, cq_context: &mut *mut c_void) {
        let mut waiting = std::iter::from_fn(|| channel.next_event(Some(Duration::ZERO)));
        let Some(announced) = waiting.find_map(|tag| channel.context.objects.deliver::<ibv_cq>(tag)) else {
            return Ok(Attempt::WaitOn(channel.as_fd().as_raw_fd()));
        };
        // SAFETY: the queue stays until this event is acknowledged.
        (*cq, *cq_context) = (announced, unsafe { (*announced).cq_context });
        Ok(Attempt::Done)
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_ack_async_event(event: &ibv_async_event) -> () {
        // SAFETY: the type says which field `deliver` filled, and the object stays until acknowledged.
        unsafe {
            match event.event_type {
                IBV_EVENT_CQ_ERR => Cq::from_classic(event.element.cq)?.acknowledge(1),
                IBV_EVENT_SRQ_LIMIT_REACHED => <&Srq>::from_c(event.element.srq)?.acknowledge(1),
                IBV_EVENT_QP_FATAL
                | IBV_EVENT_QP_REQ_ERR
                | IBV_EVENT_QP_ACCESS_ERR
                | IBV_EVENT_COMM_EST
                | IBV_EVENT_SQ_DRAINED
                | IBV_EVENT_QP_LAST_WQE_REACHED => Qp::from_classic(event.element.qp)?.acknowledge(1),
                _ => {}
            }
        }
        Ok(())
    }

    fn ibv_ack_cq_events(cq: &Cq, count: u32) -> () {
        cq.acknowledge(count);
        Ok(())
    }
}
