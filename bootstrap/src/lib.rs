//! What each Kubernetes distribution needs: image contents, node plans and cloud-init.
