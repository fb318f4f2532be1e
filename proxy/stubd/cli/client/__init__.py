"""The client behind `stubd infer`."""
