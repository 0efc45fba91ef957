"""The SA database of client registrations: multicast groups, services and subscriptions."""
