"""Speculation: the stock drafters, the MTP head's drafts, and the policy that sets how long a draft is."""
