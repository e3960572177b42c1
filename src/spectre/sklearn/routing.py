"""The routing of metadata from a cross-validated estimator to its splitter."""

from typing import Any, ClassVar

from sklearn import get_config
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing


class SplitterRoutingMixin:
    """For an estimator with the parameter `cv`, whose `fit` takes `groups` and `**params`."""

    cv: Any

    # The splitter consumes `groups`, so it is the splitter that requests them.
    __metadata_request__fit: ClassVar = {"groups": UNUSED}

    def get_metadata_routing(self) -> Any:
        """Return a router that consumes `sample_weight` and forwards metadata to the splitter.

        Returns
        -------
        MetadataRouter
            The routing of the metadata passed to `fit`.
        """
        mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=check_cv(self.cv), method_mapping=mapping)

    def _route_split_params(self, sample_weight: Any, groups: Any, params: dict[str, Any]) -> Any:
        """Return the keyword arguments of the splitter's `split`."""
        metadata = params if groups is None else params | {"groups": groups}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", sample_weight=sample_weight, **metadata)
            return routed["splitter"]["split"]
        if params:
            raise ValueError(
                f"Passing {sorted(params)} to {type(self).__name__}.fit is only supported if "
                "enable_metadata_routing=True, which sklearn.set_config sets."
            )
        return metadata
