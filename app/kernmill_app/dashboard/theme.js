// Applies the saved theme. This script blocks rendering, so that the other theme never flashes.

document.documentElement.dataset.theme = localStorage.getItem("kernmill.theme") ?? "system";
