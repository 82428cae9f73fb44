# Written by nodekiln, as are the values in nodekiln.auto.tfvars.json. Change the cluster file, and emit again.

variable "payloads" {
  description = "The folder that `nodekiln cloud-init --out` wrote. By default, payloads/ beside this file."
  type        = string
  default     = null
}

variable "nodekiln_format" {
  type = number
}

variable "cluster_name" {
  type = string
}

variable "api_address" {
  type = string
}

variable "networks" {
  type = any
}

variable "nodes" {
  type = any
}

variable "firewall_rules" {
  type = any
}

variable "platform" {
  type = any
}

locals {
  payloads = coalesce(var.payloads, "${path.module}/payloads")
  images   = toset([for node in var.nodes : node.image])
  data_gib = { for name, node in var.nodes : name => ceil(node.data_disk_mib / 1024) if node.data_disk_mib != null }
}

# A node is replaced when this changes.
resource "terraform_data" "image" {
  for_each = var.nodes
  input    = each.value.image
}

output "addresses" {
  value = { for name, node in var.nodes : name => node.nics[0].address }
}
