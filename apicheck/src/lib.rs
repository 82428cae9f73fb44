//! Finds deprecated and removed Kubernetes APIs in files and clusters.
