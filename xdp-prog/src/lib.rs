//! The XDP program that steers RoCE frames to AF_XDP sockets, and its loader.
