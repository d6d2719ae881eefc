//! RDMA verbs over a kernel-bypass soft RoCE adapter.
