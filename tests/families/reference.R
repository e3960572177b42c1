# Print the results of glmnet or coxph on the arrays in a directory. write_reference.py runs it.
suppressMessages({
  library(glmnet)
  library(survival)
})
glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-13, mxitnr = 1000)
arguments <- commandArgs(TRUE)
task <- arguments[2]
family <- arguments[3]
ties <- arguments[4]

read_array <- function(name) {
  file <- file.path(arguments[1], name)
  if (file.exists(file)) readBin(file, "double", file.size(file) / 8, endian = "little")
}
print_values <- function(name, values) cat(name, sprintf("%.10g", values), "\n")

X <- matrix(read_array("X"), read_array("n"))
y <- drop(matrix(read_array("y"), nrow(X)))
case_weights <- read_array("weights")
stratum <- read_array("strata")
if (family == "cox") {
  # glmnet rejects the time 0, so all times are shifted by 1.
  y <- if (ncol(y) == 3) Surv(y[, 1] + 1, y[, 2] + 1, y[, 3]) else Surv(y[, 1] + 1, y[, 2])
}

if (task == "glmnet") {
  path <- glmnet(
    X, if (is.null(stratum)) y else stratifySurv(y, stratum),
    family = if (family == "gamma") Gamma("log") else family, weights = case_weights,
    offset = read_array("offset"), alpha = 0.5, lambda = read_array("alphas"), cox.ties = ties,
    control = list(thresh = 1e-14, maxit = 1e8)
  )
  # In the order (alpha, class, feature).
  coef <- as.vector(as.matrix(if (is.list(path$beta)) do.call(rbind, path$beta) else path$beta))
  print_values("indices", which(coef != 0) - 1)
  print_values("coef", coef[coef != 0])
  print_values("intercept", if (is.null(path$a0)) c(0, 0) else path$a0)
  print_values("explained", path$dev.ratio)
} else {
  data <- data.frame(X, stratum = if (is.null(stratum)) 0 else stratum)
  model <- coxph(
    reformulate(c(head(names(data), -1), if (!is.null(stratum)) "strata(stratum)"), "y"), data,
    weights = case_weights, ties = ties, robust = FALSE,
    control = coxph.control(eps = 1e-11, toler.chol = 1e-13)
  )
  print_values("coef", coef(model))
  print_values("concordance", model$concordance[["concordance"]])
  times <- quantile(y[data$stratum == data$stratum[1], ncol(y) - 1], c(0.1, 0.5, 0.9), type = 1)
  print_values("times", times - 1)
  print_values("survival", summary(survfit(model, data[1, ], se.fit = FALSE), times)$surv)
}
